# A template: it stays suspended, and launch.sh starts a copy of it for each run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: silvic-ray
spec:
  suspend: true
  entrypoint: python jobs/score.py --config jobs/nightly.toml --device cpu --wait-for-devices 1200
  shutdownAfterJobFinishes: true
  # The schedule retries instead, because it can tell exit codes apart.
  backoffLimit: 0
  preRunningDeadlineSeconds: 1800
  activeDeadlineSeconds: 21600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      # No scoring here: the driver needs these cores.
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        metadata:
          annotations: {karpenter.sh/do-not-disrupt: "true"}
        spec:
          serviceAccountName: silvic-ray
          nodeSelector: {karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64}
          containers:
            - name: head
              image: silvic-ray
              resources:
                limits: {cpu: "3", memory: 12Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: silvic-ray
            # Only the head's autoscaler needs the Kubernetes API.
            automountServiceAccountToken: false
            nodeSelector: {karpenter.sh/capacity-type: spot, kubernetes.io/arch: amd64}
            containers:
              - name: worker
                image: silvic-ray
                resources:
                  limits: {cpu: "30", memory: 52Gi}
  # Losing the submitter fails the run, so it stays off spot nodes too.
  submitterPodTemplate:
    metadata:
      annotations: {karpenter.sh/do-not-disrupt: "true"}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      nodeSelector: {karpenter.sh/capacity-type: on-demand, kubernetes.io/arch: amd64}
      containers:
        - name: submitter
          image: silvic-ray
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
