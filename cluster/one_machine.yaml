# One machine, reached over SSH, on which `make image` has run. Keep data and runs in
# /srv/crossreel. Then: ray up cluster/one_machine.yaml
cluster_name: crossreel
auth_mode: token
provider:
  type: local
  head_ip: 127.0.0.1
  worker_ips: []
auth:
  ssh_user: ubuntu  # change

docker:
  image: crossreel
  pull_before_run: false
  container_name: crossreel
  run_options:
    - --gpus=all  # drop this where there is none
    - --ulimit=nofile=65536 --ulimit=memlock=-1
    - --volume=/var/cache/crossreel:/root/.cache
    - --volume=/srv/crossreel:/srv/crossreel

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
