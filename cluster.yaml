# For Ray's cluster launcher on AWS: an on-demand head that runs the driver, and spot GPU workers.
# Before `ray up cluster.yaml`, fill in the three values marked CHANGE. docs/guides/deploy.md walks through it.
cluster_name: shardwise
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # No CPUs for Ray, so that no worker lands beside the driver.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: ami-00000000000000000  # CHANGE: Ubuntu 24.04 with the NVIDIA driver, in your region
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  spot_gpu:
    min_workers: 1
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: ami-00000000000000000  # CHANGE: the same image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}

file_mounts:
  ~/shardwise: .
rsync_exclude: [.git, .venv, runs]

setup_commands:
  - sudo apt-get update && sudo apt-get install -y make python3-venv nfs-common
  # Data and run folders go on a file system that every node mounts. CHANGE: your EFS address.
  - >-
    sudo mkdir -p /mnt/shared && (mountpoint -q /mnt/shared ||
    sudo mount -t nfs4 fs-00000000.efs.us-west-2.amazonaws.com:/ /mnt/shared) && sudo chown ubuntu /mnt/shared
  - make -C ~/shardwise setup
  - grep -q shardwise/.venv ~/.bashrc || echo 'export PATH="$HOME/shardwise/.venv/bin:$PATH"' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
