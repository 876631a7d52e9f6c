# One machine, reached over SSH. From the repository root: ray up cluster/one_machine.yaml
cluster_name: crossreel
auth_mode: token
provider:
  type: local
  head_ip: 127.0.0.1
  worker_ips: []
auth:
  ssh_user: ubuntu  # change

# Read by `ray up` only as a note: where data and runs live, and a job that uses them.
metadata:
  storage: /srv/crossreel
  job: python trainers/vmrnet.py --data /srv/crossreel/data --run /srv/crossreel/runs/first

file_mounts:
  ~/crossreel-source: .
rsync_exclude: [.git, .venv, runs]
setup_commands:
  - python3 -m venv ~/crossreel-env
  - ~/crossreel-env/bin/pip install "$HOME/crossreel-source"
  - grep -q crossreel-env ~/.bashrc || echo '. ~/crossreel-env/bin/activate' >> ~/.bashrc
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; cd ~/crossreel-source &&
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
