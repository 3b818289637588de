apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - name: silvic-ray
    newName: 111122223333.dkr.ecr.us-east-1.amazonaws.com/silvic-ray
    # Give each build a new tag, so that every node runs the same code.
    newTag: cpu-1
