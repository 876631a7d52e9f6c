# The fields of KubeRay's ray.io/v1 RayJob that cluster/kuberay.yaml uses. KubeRay publishes its
# full schema only in its repository. Any other field fails here, so that a typo cannot pass.
$defs:
  text: {type: string}
  count: {type: integer, minimum: 0}
  texts: {type: object, additionalProperties: {type: string}}
  pod:
    required: [spec]
    properties:
      spec:
        additionalProperties: false
        required: [containers, volumes]
        properties:
          volumes: {items: {required: [name, persistentVolumeClaim]}}
          containers:
            items:
              additionalProperties: false
              required: [name, image, volumeMounts]
              properties:
                name: {$ref: "#/$defs/text"}
                image: {$ref: "#/$defs/text"}
                resources: {additionalProperties: false, properties: {limits: {$ref: "#/$defs/texts"}}}
                volumeMounts: {items: {required: [name, mountPath]}}
additionalProperties: false
required: [apiVersion, kind, metadata, spec]
properties:
  apiVersion: {const: ray.io/v1}
  kind: {const: RayJob}
  metadata: {required: [name]}
  spec:
    additionalProperties: false
    properties:
      entrypoint: {$ref: "#/$defs/text"}
      runtimeEnvYAML: {$ref: "#/$defs/text"}
      backoffLimit: {$ref: "#/$defs/count"}
      shutdownAfterJobFinishes: {type: boolean}
      rayClusterSpec:
        additionalProperties: false
        required: [headGroupSpec, authOptions]
        properties:
          rayVersion: {$ref: "#/$defs/text"}
          authOptions: {const: {mode: token}}
          headGroupSpec:
            additionalProperties: false
            required: [template]
            properties:
              rayStartParams: {$ref: "#/$defs/texts"}
              template: {$ref: "#/$defs/pod"}
          workerGroupSpecs:
            items:
              additionalProperties: false
              required: [groupName, minReplicas, maxReplicas, template]
              properties:
                groupName: {$ref: "#/$defs/text"}
                replicas: {$ref: "#/$defs/count"}
                minReplicas: {$ref: "#/$defs/count"}
                maxReplicas: {$ref: "#/$defs/count"}
                rayStartParams: {$ref: "#/$defs/texts"}
                template: {$ref: "#/$defs/pod"}
