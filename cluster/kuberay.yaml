# Two pods of eight GPUs, for KubeRay 1.6 or later. Change the image. The claim `crossreel` must be
# ReadWriteMany, and hold the prepared data. Then: kubectl apply -f cluster/kuberay.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: crossreel
spec:
  # A retry runs the same command, which goes on from the last checkpoint.
  entrypoint: crossreel train vmrnet --data /shared/data --run /shared/runs/first
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/crossreel:1
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: crossreel}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "64", memory: 256Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
