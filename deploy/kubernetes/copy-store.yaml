# Copies one volume of the earlier StatefulSet into the bucket. Put in your image, your bucket and
# the claim's number. docs/guides/kubernetes.md has the steps.
apiVersion: v1
kind: Pod
metadata:
  name: copy-store
  namespace: kernelpool
spec:
  restartPolicy: Never
  serviceAccountName: kernelpool
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10002
    runAsGroup: 10002
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: copy
      image: registry.example.com/kernelpool-service:1
      command: [python, -m, kernelpool, copy-store, /data/store, "s3://your-bucket/kernelpool"]
      envFrom:
        - secretRef:
            name: kernelpool-s3
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - {name: data, mountPath: /data, readOnly: true}
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: data-kernelpool-0
