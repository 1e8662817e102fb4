# Put in your two images, and then: kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - sandboxes.yaml
  - service.yaml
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
      - KERNELPOOL_STORE=/data/store
