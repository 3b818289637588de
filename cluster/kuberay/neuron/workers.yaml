- op: replace
  path: /spec/entrypoint
  value: python jobs/score.py --config jobs/nightly.toml --device neuron --wait-for-devices 1200
# Ray's autoscaler does not read Neuron limits, so without this it could not scale from zero.
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/resources
  value: {neuron_cores: "2"}
# The one chip of an inf2.xlarge, which has two cores.
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources/limits
  value: {cpu: "3", memory: 12Gi, aws.amazon.com/neuron: "1"}
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/nodeSelector/node.kubernetes.io~1instance-type
  value: inf2.xlarge
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations
  value: [{key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}]
