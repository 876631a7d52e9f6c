# Two pods of eight GPUs, for KubeRay 1.6 or later. The claim `crossreel` must be ReadWriteMany,
# and hold the prepared data and this project's wheel (python -m build --wheel).
# Then: kubectl apply -f cluster/kuberay.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: crossreel
spec:
  # A retry runs the same command, which goes on from the last checkpoint.
  entrypoint: python -m crossreel train vmrnet --data /shared/data --run /shared/runs/first
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    pip: [/shared/crossreel-0.1.0-py3-none-any.whl]
    config: {setup_timeout_seconds: 1800}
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
              image: &image rayproject/ray:2.61.0-py312-gpu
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
