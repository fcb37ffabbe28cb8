{{- if .Values.autoscaling.enabled }}
{{- if not .Values.serviceMonitor.enabled }}{{ fail "autoscaling reads the lag from Prometheus: set serviceMonitor.enabled" }}{{ end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "haltwire.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "haltwire.name" . }}}
  minReplicaCount: {{ .Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- /* Each change is a rebalance, and lag falls to nothing as soon as there are enough workers. */}}
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "set autoscaling.prometheusUrl" .Values.autoscaling.prometheusUrl | quote }}
        query: sum(avg_over_time(haltwire_lag_records{stage="task", {{ include "haltwire.series" . }}}[1m]))
        threshold: {{ .Values.autoscaling.lagPerWorker | int | quote }}
{{- end }}
