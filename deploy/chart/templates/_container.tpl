{{/* The mode, or nothing if kube-proxy's ConfigMap decides it. */}}
{{- define "vipline.mode" -}}
{{ .Values.mode | default (empty .Values.kubeProxyConfigMap | ternary "nftables" "") }}
{{- end }}

{{/* Each of these two is empty for "no". */}}
{{- define "vipline.mayUseIpvs" -}}
{{ if has (include "vipline.mode" .) (list "ipvs" "") }}yes{{ end }}
{{- end }}
{{- define "vipline.exposesMetrics" -}}
{{ if or .Values.metrics.expose .Values.metrics.podMonitor .Values.metrics.asKubeProxy }}yes{{ end }}
{{- end }}

{{/* What the init container and the proxy have in common. It ends inside args, so that more can follow. */}}
{{- define "vipline.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef: {fieldPath: spec.nodeName}
  {{- if .Values.apiServer.host }}
  # The default is a ClusterIP, which works only once a proxy has programmed it.
  - {name: KUBERNETES_SERVICE_HOST, value: {{ quote .Values.apiServer.host }}}
  - {name: KUBERNETES_SERVICE_PORT, value: "{{ int .Values.apiServer.port }}"}
  {{- end }}
volumeMounts:
  - {name: xtables-lock, mountPath: /run/xtables.lock}
  {{- if include "vipline.mayUseIpvs" . }}
  # Before Linux 5.16, ip_vs has to be loaded with modprobe.
  - {name: modules, mountPath: /lib/modules, readOnly: true}
  {{- end }}
  {{- if .Values.kubeProxyConfigMap }}
  - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
  {{- end }}
args:
  - run
  - --hostname-override=$(NODE_NAME)
  {{- if .Values.kubeProxyConfigMap }}
  - --config=/var/lib/kube-proxy/config.conf
  {{- end }}
  {{- with include "vipline.mode" . }}
  - --proxy-mode={{ . }}
  {{- end }}
  {{- with .Values.clusterCIDR }}
  - {{ printf "--cluster-cidr=%s" . | quote }}
  {{- end }}
  {{- if ne (int .Values.healthzPort) 10256 }}
  - --healthz-port={{ int .Values.healthzPort }}
  {{- end }}
  {{- if include "vipline.exposesMetrics" . }}
  - --metrics-bind-address=0.0.0.0:{{ int .Values.metrics.port }}
  {{- else if ne (int .Values.metrics.port) 10249 }}
  - --metrics-port={{ int .Values.metrics.port }}
  {{- end }}
  {{- if .Values.metrics.perService }}
  - --service-metrics
  {{- end }}
  {{- if .Values.watchPods }}
  - --watch-pods
  {{- end }}
  {{- /* `helm upgrade --reuse-values` from an earlier chart has neither of these two maps. */}}
  {{- $failover := .Values.failover | default dict }}
  {{- $limits := .Values.limits | default dict }}
  {{- if not (dig "enabled" true $failover) }}
  - --failover=false
  {{- end }}
  {{- if $failover.evict }}
  - --passive-health-checks
  {{- end }}
  {{- if not (dig "annotations" true $limits) }}
  - --annotations=false
  {{- end }}
  {{- range list "annotationNamespaces" "healthCheckAddresses" "portRangeAddresses" }}
  {{- if index $limits . }}
  - {{ printf "--%s=%s" (kebabcase .) (index $limits . | join ",") | quote }}
  {{- end }}
  {{- end }}
  {{- range list "maxRangePorts" "maxAnnotatedSize" "maxNamespaceAnnotatedSize" "maxNodeAnnotatedSize" }}
  {{- if not (kindIs "invalid" (index $limits .)) }}
  - --{{ kebabcase . }}={{ index $limits . | int }}
  {{- end }}
  {{- end }}
  {{- range .Values.extraArgs }}
  - {{ quote . }}
  {{- end }}
{{- end }}
