# RayCronJob has no concurrency policy. This CronJob's pod lives as long as the run does, so
# Forbid covers the run; and launch.sh refuses a second RayJob even if the pod is lost.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: silvic-ray-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  # Each try scores the UTC date on which it starts: the scheduled time plus both deadlines
  # must fall before midnight.
  startingDeadlineSeconds: 7200
  jobTemplate:
    spec:
      activeDeadlineSeconds: 68400
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # The replacement for an evicted pod finds the run and follows it.
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          # These exit codes need a person, and a retry that passed would hide a failed check.
          - action: FailJob
            onExitCodes: {operator: In, values: [2, 3, 4]}
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: silvic-ray-schedule
          nodeSelector: {kubernetes.io/arch: amd64}
          containers:
            - name: launch
              image: silvic-ray
              command: [bash, cluster/kuberay/launch.sh]
              resources:
                requests: {cpu: 50m, memory: 128Mi}
                limits: {memory: 256Mi}
