{{- if not (or .Values.apiServer.host .Values.kubeProxyConfigMap) }}
{{- fail "set apiServer.host or kubeProxyConfigMap: a proxy cannot reach the API server through its ClusterIP" }}
{{- end }}
{{- if and .Values.apiServer.host .Values.kubeProxyConfigMap }}
{{- fail "set apiServer.host or kubeProxyConfigMap, not both: the ConfigMap names the API server" }}
{{- end }}
{{- $hasKubeProxysLabel := and .Values.metrics.asKubeProxy (not .Values.metrics.podMonitor) }}
{{- if and $hasKubeProxysLabel (ne .Release.Namespace "kube-system") }}
{{- fail "kube-prometheus-stack looks for kube-proxy in kube-system: install there, or also set metrics.podMonitor" }}
{{- end }}
{{- $canDropPrivilege := has (include "vipline.mode" .) (list "nftables" "iptables" "userspace") }}
{{- $isPrivileged := or .Values.privileged (not $canDropPrivilege) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .Release.Name }}}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ .Release.Name }}
        {{- if $hasKubeProxysLabel }}
        k8s-app: kube-proxy
        {{- end }}
        {{- if .Values.canary }}
        vipline/canary: "true"
        {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
        {{- if .Values.canary }}
        vipline/canary: "true"
        {{- end }}
        {{- with .Values.nodeSelector }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if .Values.canary }}
      # Neither proxy starts on a node until the other has stopped. A kube-proxy that was still running would put back
      # the rules that we remove, and those would then go stale and win over ours.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              namespaces: [kube-system]
              labelSelector:
                matchLabels: {k8s-app: kube-proxy}
      {{- end }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- if not $isPrivileged }}
      initContainers:
        # Only a privileged container can write to /proc/sys.
        - name: sysctls
          {{- include "vipline.container" . | nindent 10 }}
            - --init-only
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
      {{- end }}
      containers:
        - name: vipline
          {{- include "vipline.container" . | nindent 10 }}
          securityContext:
            {{- if $isPrivileged }}
            privileged: true
            {{- else }}
            # NET_RAW is for iptables-legacy, from which kube-proxy's rules may have to be removed in any mode.
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
            readOnlyRootFilesystem: true
          {{- if include "vipline.exposesMetrics" . }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
          {{- end }}
          # /livez answers before the rules are in, so it is this probe that holds a rollout back.
          startupProbe:
            exec:
              command: [vipline, ready]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /livez, port: {{ int .Values.healthzPort }}}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: {{ int .Values.healthzPort }}}
            timeoutSeconds: 5
            failureThreshold: 12
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        {{- if include "vipline.mayUseIpvs" . }}
        - name: modules
          hostPath: {path: /lib/modules}
        {{- end }}
        {{- with .Values.kubeProxyConfigMap }}
        - name: kube-proxy
          configMap: {name: {{ quote . }}}
        {{- end }}
