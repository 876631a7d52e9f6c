# Two nodes of eight H100s on AWS, joined by EFA. Change what is marked, as docs/clusters.md
# describes. Then: ray up cluster/aws.yaml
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
      ImageId: ami-CHANGE  # a Deep Learning Base GPU AMI: NVIDIA's driver, EFA's, and Docker
      IamInstanceProfile: {Name: crossreel-nodes}  # its role needs nodes/aws_policy.json
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}
      # One of the machine's 32 EFA cards. With more, it gets no public address: then set
      # provider.use_internal_ips, and run `ray up` from inside the network.
      NetworkInterfaces:
        - InterfaceType: efa
          DeviceIndex: 0
          AssociatePublicIpAddress: true
          SubnetId: subnet-CHANGE
          Groups: [sg-CHANGE]  # allows SSH from you, and all traffic from and to itself
  worker:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config: *node

docker:
  image: CHANGE.dkr.ecr.us-west-2.amazonaws.com/crossreel:1  # built with EFA=...
  container_name: crossreel
  run_options:
    - --gpus=all
    - --ulimit=nofile=65536 --ulimit=memlock=-1
    - --volume=/var/cache/crossreel:/root/.cache
    - --device=/dev/infiniband
initialization_commands:
  - >-
    aws ecr get-login-password --region us-west-2 |
    docker login --username AWS --password-stdin CHANGE.dkr.ecr.us-west-2.amazonaws.com

# The image holds everything. Ray's defaults for these would install other versions over it.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
