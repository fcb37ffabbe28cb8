apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "haltwire.metadata" . | nindent 2 }}
data:
  haltwire.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
