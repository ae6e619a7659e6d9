{{- if .Values.standbys.enabled }}
{{- range $shard := until (int .Values.shards) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "{{ include "gradpool.name" $ }}-{{ $shard }}"
  labels:
    {{- include "gradpool.setLabels" (list $ $shard) | nindent 4 }}
spec:
  minAvailable: 1
  selector:
    matchLabels:
      {{- include "gradpool.setLabels" (list $ $shard) | nindent 6 }}
{{- end }}
{{- end }}
