# vipline on every node of a cluster with no proxy. Set the image, the API address and the Pods' range.
# tools/manifests writes this file from the chart, with apiServer.host=192.0.2.1,clusterCIDR=10.244.0.0/16.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vipline
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vipline
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-proxier
subjects:
  - kind: ServiceAccount
    name: vipline
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vipline
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vipline}
  minReadySeconds: 5
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vipline
    spec:
      serviceAccountName: vipline
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        # Only a privileged container can write to /proc/sys.
        - name: sysctls
          image: "localhost/vipline:0.4.0"
          imagePullPolicy: IfNotPresent
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # The default is a ClusterIP, which works only once a proxy has programmed it.
            - {name: KUBERNETES_SERVICE_HOST, value: "192.0.2.1"}
            - {name: KUBERNETES_SERVICE_PORT, value: "6443"}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
          args:
            - run
            - --hostname-override=$(NODE_NAME)
            - --proxy-mode=nftables
            - "--cluster-cidr=10.244.0.0/16"
            - --init-only
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
      containers:
        - name: vipline
          image: "localhost/vipline:0.4.0"
          imagePullPolicy: IfNotPresent
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # The default is a ClusterIP, which works only once a proxy has programmed it.
            - {name: KUBERNETES_SERVICE_HOST, value: "192.0.2.1"}
            - {name: KUBERNETES_SERVICE_PORT, value: "6443"}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
          args:
            - run
            - --hostname-override=$(NODE_NAME)
            - --proxy-mode=nftables
            - "--cluster-cidr=10.244.0.0/16"
          securityContext:
            # NET_RAW is for iptables-legacy, from which kube-proxy's rules may have to be removed in any mode.
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            readOnlyRootFilesystem: true
          # /livez answers before the rules are in, so it is this probe that holds a rollout back.
          startupProbe:
            exec:
              command: [vipline, ready]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /livez, port: 10256}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: 10256}
            timeoutSeconds: 5
            failureThreshold: 12
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
