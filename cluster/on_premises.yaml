# Your own hosts, which have Docker and all mount /mnt/shared. Change the addresses, the user and
# the image. Then: ray up cluster/on_premises.yaml
cluster_name: crossreel
auth_mode: token
provider:
  type: local
  head_ip: node1.example.com
  worker_ips: [node2.example.com, node3.example.com]
auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/crossreel:1
  container_name: crossreel
  run_options:
    - --gpus=all
    - --ulimit=nofile=65536 --ulimit=memlock=-1
    - --volume=/var/cache/crossreel:/root/.cache
    - --volume=/mnt/shared:/mnt/shared
    # - --device=/dev/infiniband  # where the hosts have InfiniBand or RoCE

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
