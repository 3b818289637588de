# What the three devices share. Apply one of the folders beside this one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: silvic-ray
resources: [access.yaml, rayjob.yaml, schedule.yaml]
