apiVersion: v1
kind: Service
metadata:
  name: {{ include "gradpool.name" . | quote }}
  labels:
    {{- include "gradpool.shardLabels" . | nindent 4 }}
spec:
  clusterIP: None
  # A shard that is starting or stopping must still be found by the others.
  publishNotReadyAddresses: true
  selector:
    {{- include "gradpool.shardLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7411}
    {{- if .Values.metrics.enabled }}
    - {name: metrics, port: {{ .Values.metrics.port }}}
    {{- end }}
