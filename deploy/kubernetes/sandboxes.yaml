# Where sandboxes run, and what a pool may do there. Keep everything else out of this namespace:
# whoever can make a pod in it can read its secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: kernelpool-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# No traffic in or out. A pool talks to its sandboxes through the API server.
# It selects by label, since the check that it is enforced needs two pods that it leaves alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandboxes
  namespace: kernelpool-sandboxes
spec:
  podSelector:
    matchLabels:
      kernelpool-role: sandbox
  policyTypes: [Ingress, Egress]
---
# At least (replicas + 1) x (max_sessions + warm + 8), for a rollout and sandboxes that are starting.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: sandboxes
  namespace: kernelpool-sandboxes
spec:
  hard:
    pods: "450"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kernelpool
  namespace: kernelpool-sandboxes
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, watch, delete]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create] # a websocket is opened with GET, and newer servers ask for both
  - apiGroups: [""]
    resources: [persistentvolumeclaims] # only with storage_class: one for each workspace on disk
    verbs: [create, get, delete]
  - apiGroups: [batch]
    resources: [jobs] # one a pool, which runs nothing: it owns the pods, and expires without the pool
    verbs: [create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kernelpool
  namespace: kernelpool-sandboxes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kernelpool
subjects:
  - kind: ServiceAccount
    name: kernelpool
    namespace: kernelpool
