# The service as earlier releases shipped it, from which the upgrade is tested.
apiVersion: v1
kind: Namespace
metadata:
  name: kernelpool
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kernelpool
  namespace: kernelpool
---
apiVersion: v1
kind: Service
metadata:
  name: kernelpool
  namespace: kernelpool
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: kernelpool
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kernelpool
  namespace: kernelpool
spec:
  serviceName: kernelpool
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: kernelpool
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kernelpool
    spec:
      serviceAccountName: kernelpool
      enableServiceLinks: false # they could set KERNELPOOL_PORT
      terminationGracePeriodSeconds: 120 # a minute for running cells, and one to put sessions to sleep
      securityContext:
        runAsNonRoot: true
        runAsUser: 10002
        runAsGroup: 10002
        fsGroup: 10002
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: service
          image: kernelpool-service # kustomization.yaml names the real one
          envFrom:
            - configMapRef:
                name: kernelpool
          env:
            - name: KERNELPOOL_TOKEN
              valueFrom:
                secretKeyRef:
                  name: kernelpool
                  key: token
            - name: POD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: KERNELPOOL_SERVER_NAMES
              value: $(POD).kernelpool.kernelpool.svc,$(POD).kernelpool.kernelpool.svc.cluster.local
          ports:
            - name: http
              containerPort: 8000
          livenessProbe: # a restart ends every sandbox, so it waits for two minutes of silence
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp # files on their way in or out
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data # sleeping sessions, which so outlast a restart
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 12Gi
