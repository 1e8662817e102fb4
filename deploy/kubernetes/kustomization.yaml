# Put in your two images and your bucket, and then: kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - sandboxes.yaml
  - service.yaml
replicas:
  - {name: kernelpool, count: 3}
images:
  - name: kernelpool-service
    newName: registry.example.com/kernelpool-service
    newTag: "1"
configMapGenerator:
  - name: kernelpool
    namespace: kernelpool
    literals: # any setting of docs/reference/settings.md
      - KERNELPOOL_IMAGE=registry.example.com/kernelpool:1
      - KERNELPOOL_BACKEND=kubernetes
      - KERNELPOOL_NAMESPACE=kernelpool-sandboxes
      - KERNELPOOL_WAIVE=noexec # Kubernetes cannot mount /tmp so
      - KERNELPOOL_PIDS=128 # no less than the kubelet's podPidsLimit
      - KERNELPOOL_MAX_SESSIONS=100
      - KERNELPOOL_WARM=2
      - KERNELPOOL_STORE=s3://your-bucket/kernelpool
      - KERNELPOOL_STORE_SIZE=1000g # for all replicas; past it, the oldest sleeping sessions are dropped
      - KERNELPOOL_CHECKPOINTS=true # or a replica that dies takes its sessions' latest work with it
      - KERNELPOOL_SERVER_NAMES=kernelpool,kernelpool.kernelpool,kernelpool.kernelpool.svc,kernelpool.kernelpool.svc.cluster.local
