# GPT-J-6B on AWS. From the top of this checkout:
#   ray up cluster.yaml
#   ray exec cluster.yaml 'serve run --non-blocking serve_app:app'
# Its settings are in deploy/cluster.env. See docs/guides/deployment.md.
cluster_name: gptj-serve
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

# With no security group named, the launcher makes one that lets in SSH and nothing else.
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: gptj-serve
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_worker_niceness=0
    - --env RAY_ROTATION_MAX_BYTES=20000000
    - --env RAY_ROTATION_BACKUP_COUNT=2
    - --env RAY_event_stats_print_interval_ms=21600000
  head_run_options:
    - --shm-size=16g

head_node_type: head
available_node_types:
  # Downloads and converts once, keeps the weights in its object store, and answers HTTP.
  head:
    resources: {CPU: 4}
    node_config:
      InstanceType: r6i.xlarge  # 32 GiB
      # AWS's latest. The driver of Ray's default image is too old for torch's CUDA.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Throughput: 500}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge  # An A10G with 24 GB. g4dn.xlarge has a 16 GB T4.
      ImageId: same-as-head  # Filled in on the head, by deploy/worker_image.py.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Throughput: 500}
  # To use spot instances, move some or all of the max_workers above to here.
  spot:
    min_workers: 0
    max_workers: 0
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: same-as-head
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

file_mounts:
  ~/gptj-serve: .
  # A folder outside the checkout, for `api-keys` (one a line) and `secrets.env` (HF_TOKEN=…).
  # Docker would go on showing the old contents of a file that was mounted by itself.
  # ~/secrets: ~/.config/gptj-serve
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  # The mount belongs to the host's user, and building writes beside the source.
  - >-
    rm -rf /tmp/gptj-serve && cp -r ~/gptj-serve /tmp/gptj-serve &&
    pip install --no-cache-dir -c /tmp/gptj-serve/constraints.txt /tmp/gptj-serve
head_setup_commands:
  - pip install --no-cache-dir boto3
  - python ~/gptj-serve/deploy/worker_image.py ~/ray_bootstrap_config.yaml ~/autoscaling.yaml
  # Read by each `ray exec`. A container's own variables would outlive any edit.
  - >-
    grep -q cluster.env ~/.bashrc || echo
    'set -a; . ~/gptj-serve/deploy/cluster.env;
    [ ! -f ~/secrets/secrets.env ] || . ~/secrets/secrets.env;
    [ ! -f ~/secrets/api-keys ] || GPTJ_API_KEY_FILE=~/secrets/api-keys; set +a'
    >> ~/.bashrc
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --object-store-memory=15000000000 --metrics-export-port=8081
    --autoscaling-config=~/autoscaling.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --metrics-export-port=8081
