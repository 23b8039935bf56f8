{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.metrics.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .Release.Name }}}
  podMetricsEndpoints:
    - port: metrics
      # With these, alerts and the dashboard show a node's name, and not its address.
      relabelings:
        - {targetLabel: job, replacement: {{ .Values.metrics.asKubeProxy | ternary "kube-proxy" "vipline" }}}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if .Values.metrics.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.metrics.labels }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
