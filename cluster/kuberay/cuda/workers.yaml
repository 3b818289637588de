- op: replace
  path: /spec/entrypoint
  value: python jobs/score.py --config jobs/nightly.toml --device cuda --wait-for-devices 1200
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas
  value: 8
# One GPU outruns many decoding cores, so it gets nearly all of a g6.8xlarge.
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources/limits
  value: {cpu: "30", memory: 100Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
