# Two nodes of eight H100s on Google Cloud. Change the project and the bucket, which the nodes'
# service account must be allowed to write. Then, from the repository root: ray up cluster/gcp.yaml
cluster_name: crossreel
auth_mode: token
max_workers: 1
provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: your-project
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 208, GPU: 8}
    node_config: &node
      machineType: a3-highgpu-8g
      scheduling: {onHostMaintenance: TERMINATE}
      serviceAccounts:
        - email: ray-autoscaler-sa-v1@your-project.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            # Ubuntu 24.04 with NVIDIA's driver and python3-venv
            sourceImage: projects/your-project/global/images/CHANGE
  worker:
    min_workers: 1
    max_workers: 1
    resources: {CPU: 208, GPU: 8}
    node_config: *node

# Read by `ray up` only as a note: where data and runs live, and a job that uses them.
metadata:
  storage: gs://your-bucket/crossreel
  job: python trainers/vmrnet.py --data gs://your-bucket/crossreel/data --run gs://your-bucket/crossreel/runs/first

file_mounts:
  ~/crossreel-source: .
rsync_exclude: [.git, .venv, runs]
setup_commands:
  - python3 -m venv ~/crossreel-env
  - ~/crossreel-env/bin/pip install "$HOME/crossreel-source[gcs]" google-api-python-client
  - grep -q crossreel-env ~/.bashrc || echo '. ~/crossreel-env/bin/activate' >> ~/.bashrc
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; cd ~/crossreel-source &&
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
