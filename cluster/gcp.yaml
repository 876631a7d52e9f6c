# Two nodes of eight H200s on Google Cloud, joined by GPUDirect RDMA. Change what is marked, as
# docs/clusters.md describes. Then: ray up cluster/gcp.yaml
cluster_name: crossreel
auth_mode: token
max_workers: 1
provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-b
  project_id: CHANGE
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 224, GPU: 8}
    node_config: &node
      machineType: a3-ultragpu-8g
      scheduling: {onHostMaintenance: TERMINATE, provisioningModel: SPOT}  # or your reservation
      serviceAccounts:
        - email: ray-autoscaler-sa-v1@CHANGE.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            diskType: hyperdisk-balanced
            # Ubuntu with NVIDIA's driver and container toolkit, Docker, gcloud and nccl-gib
            sourceImage: projects/CHANGE/global/images/CHANGE
      # Two ordinary networks, and eight subnets of one that has the zone's RoCE profile.
      networkInterfaces:
        - nicType: GVNIC
          subnetwork: regions/us-central1/subnetworks/crossreel-0
          accessConfigs: [{type: ONE_TO_ONE_NAT}]
        - {nicType: GVNIC, subnetwork: regions/us-central1/subnetworks/crossreel-1}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/crossreel-rdma-0}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/crossreel-rdma-1}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/crossreel-rdma-2}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/crossreel-rdma-3}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/crossreel-rdma-4}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/crossreel-rdma-5}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/crossreel-rdma-6}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/crossreel-rdma-7}
  worker:
    min_workers: 1
    max_workers: 1
    resources: {CPU: 224, GPU: 8}
    node_config: *node

docker:
  image: us-central1-docker.pkg.dev/CHANGE/images/crossreel:1
  container_name: crossreel
  run_options:
    - --gpus=all
    - --ulimit=nofile=65536 --ulimit=memlock=-1
    - --volume=/var/cache/crossreel:/root/.cache
    - --device=/dev/infiniband
    - --volume=/usr/local/gib:/usr/local/gib:ro --env=LD_LIBRARY_PATH=/usr/local/gib/lib64
initialization_commands:
  - gcloud auth configure-docker --quiet us-central1-docker.pkg.dev

# The image holds everything. Ray's defaults for these would install other versions over it.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    . /usr/local/gib/scripts/set_nccl_env.sh && ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - . /usr/local/gib/scripts/set_nccl_env.sh && ray start --address=$RAY_HEAD_IP:6379
