apiVersion: v1
kind: Namespace
metadata:
  name: silvic-ray
---
# The head and the workers. Tie the role that may reach your storage to this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: silvic-ray
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: silvic-ray-schedule
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: silvic-ray-schedule
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, get, list, watch]
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [silvic-ray-run]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: silvic-ray-schedule
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: silvic-ray-schedule}
subjects:
  - {kind: ServiceAccount, name: silvic-ray-schedule}
---
# KubeRay's operator polls the dashboard, which therefore cannot listen on loopback alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: silvic-ray
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    - from:
        # The operator has this label whether Helm or Kustomize installed it.
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: [kuberay-system, ray-system, default]
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
