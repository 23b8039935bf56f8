# vipline on the nodes that have the label vipline/canary=true, with kube-proxy's configuration. Set the image.
# tools/manifests writes this file from the chart, with canary=true,kubeProxyConfigMap=kube-proxy.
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
        vipline/canary: "true"
    spec:
      serviceAccountName: vipline
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
        vipline/canary: "true"
      # Neither proxy starts on a node until the other has stopped. A kube-proxy that was still running would put back
      # the rules that we remove, and those would then go stale and win over ours.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              namespaces: [kube-system]
              labelSelector:
                matchLabels: {k8s-app: kube-proxy}
      tolerations:
        - operator: Exists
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
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            # Before Linux 5.16, ip_vs has to be loaded with modprobe.
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
          args:
            - run
            - --hostname-override=$(NODE_NAME)
            - --config=/var/lib/kube-proxy/config.conf
          securityContext:
            privileged: true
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
        - name: modules
          hostPath: {path: /lib/modules}
        - name: kube-proxy
          configMap: {name: "kube-proxy"}
