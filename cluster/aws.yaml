# Two nodes of eight H100s on AWS. Change the bucket, the image and the instance profile, which
# must allow the bucket. Then, from the repository root: ray up cluster/aws.yaml
cluster_name: crossreel
auth_mode: token
max_workers: 1
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &node
      InstanceType: p5.48xlarge
      ImageId: ami-CHANGE  # Ubuntu 24.04 with NVIDIA's driver and python3-venv
      IamInstanceProfile: {Name: crossreel-nodes}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}
  worker:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config: *node

# Read by `ray up` only as a note: where data and runs live, and a job that uses them.
metadata:
  storage: s3://your-bucket/crossreel
  job: python trainers/vmrnet.py --data s3://your-bucket/crossreel/data --run s3://your-bucket/crossreel/runs/first

file_mounts:
  ~/crossreel-source: .
rsync_exclude: [.git, .venv, runs]
setup_commands:
  - python3 -m venv ~/crossreel-env
  - ~/crossreel-env/bin/pip install "$HOME/crossreel-source[s3]" boto3
  - grep -q crossreel-env ~/.bashrc || echo '. ~/crossreel-env/bin/activate' >> ~/.bashrc
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; cd ~/crossreel-source &&
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
