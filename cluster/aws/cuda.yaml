# GPU workers on spot instances, scaling from zero. Put in your account, region and group first.
#   ray up -y cluster/aws/cuda.yaml
#   ray dashboard cluster/aws/cuda.yaml &
#   export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265
#   ray job submit --working-dir . -- python jobs/score.py --config jobs/nightly.toml --device cuda --wait-for-devices 1200
cluster_name: silvic-ray-cuda
auth_mode: token
max_workers: 8
# Ask for all the nodes that are wanted at once, rather than doubling.
upscaling_speed: 100
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  # Give each build a new tag, so that every node runs the same code.
  image: 111122223333.dkr.ecr.us-east-1.amazonaws.com/silvic-ray:cuda-1
  container_name: silvic-ray
  head_run_options: [--env=SILVIC_RAY_CONFIG=jobs/nightly.toml]
  worker_run_options: [--gpus=all]
initialization_commands:
  - >-
    aws ecr get-login-password --region us-east-1 |
    docker login --username AWS --password-stdin 111122223333.dkr.ecr.us-east-1.amazonaws.com

head_node_type: head
available_node_types:
  head:
    # No scoring here: the driver needs these cores.
    resources: {CPU: 0}
    node_config:
      <<: &node
        # It comes with Docker, the AWS CLI and NVIDIA's driver.
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        # Put in your own group. The one that Ray would make opens ssh to every address.
        SecurityGroupIds: [sg-0123456789abcdef0]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
      InstanceType: m7i.xlarge
      IamInstanceProfile: {Name: silvic-ray-head}
  worker:
    min_workers: 0
    # Ray fills these in from the instance type.
    resources: {}
    node_config:
      <<: *node
      # One GPU outruns many decoding cores, so choose an instance with many cores.
      InstanceType: g6.8xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: silvic-ray-worker}

# The image has everything. Ray's defaults for these would install a nightly build.
setup_commands: []
head_setup_commands: []

# Ray's default opens the dashboard to the network; `ray dashboard` reaches it through ssh.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --num-cpus=0
    --dashboard-host=127.0.0.1 --metrics-export-port=8080 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
