# An example. To use it, add it to the resources of kustomization.yaml, and take `replicas` out.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: kernelpool
  namespace: kernelpool
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kernelpool}
  minReplicas: 3
  maxReplicas: 10 # raise the quota in sandboxes.yaml with it
  metrics:
    # Sandboxes are pods of their own, so a replica runs out of slots long before CPU time. This
    # needs an adapter that gives Kubernetes the figure from /metrics, such as Prometheus's.
    - type: Pods
      pods:
        metric: {name: kernelpool_leased}
        target: {type: AverageValue, averageValue: "60"} # of max_sessions=100, so that one may fail
    - type: Resource
      resource: # a replica is one event loop, and so uses about one core at most
        name: cpu
        target: {type: AverageValue, averageValue: 600m}
  behavior:
    scaleDown: # each replica that goes makes its sessions sleep and wake
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
