# Create this before you go back to kube-proxy. On every node but the canaries, a Pod waits until vipline has stopped and
# kube-proxy has synced, removes vipline's rules, and then becomes ready. Delete it when all are ready.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vipline-cleanup
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vipline-cleanup}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vipline-cleanup}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/os: linux}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: vipline/canary, operator: NotIn, values: ["true"]}
      tolerations:
        - operator: Exists
      initContainers:
        - name: cleanup
          image: localhost/vipline:0.4.0
          # If kube-proxy's metrics are not at 127.0.0.1:10249, add --metrics-bind-address=ADDRESS:PORT.
          # The wait must outlast the whole rollback, or a node's turn could come during this container's back-off.
          args: [cleanup, --wait-for-kube-proxy=24h, -v=1]
          securityContext:
            # It may have to turn route_localnet off, and only a privileged container can write to /proc/sys.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      containers:
        - name: done
          image: localhost/vipline:0.4.0
          command: [sleep, infinity]
          securityContext:
            runAsUser: 65534
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
