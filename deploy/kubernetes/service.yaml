# `kernelpool serve`. It starts once its two secrets exist; docs/guides/kubernetes.md has the steps.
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
  selector:
    app.kubernetes.io/name: kernelpool
  ports:
    - name: http
      port: 8000
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kernelpool
  namespace: kernelpool
spec:
  maxUnavailable: 1 # the others must have room for its sessions
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: kernelpool
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kernelpool
  namespace: kernelpool
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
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
      terminationGracePeriodSeconds: 130 # preStop, a minute for running cells, and one to save sessions
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kernelpool
      securityContext:
        runAsNonRoot: true
        runAsUser: 10002
        runAsGroup: 10002
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: service
          image: kernelpool-service # kustomization.yaml names the real one
          envFrom:
            - configMapRef:
                name: kernelpool
            - secretRef: # the AWS_* variables
                name: kernelpool-s3
          env:
            - name: KERNELPOOL_TOKEN
              valueFrom:
                secretKeyRef:
                  name: kernelpool
                  key: token
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: KERNELPOOL_ADVERTISE_URL
              value: http://$(POD_IP):8000 # on IPv6: http://[$(POD_IP)]:8000
          ports:
            - name: http
              containerPort: 8000
          startupProbe: # a rollout stops at a replica that cannot use the store or start sandboxes
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe: # not /readyz: while no sandbox can start, the running ones must stay in reach
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # for every node to take this pod out of the Service; it needs Kubernetes 1.30
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp # files on their way in or out
          emptyDir: {}
