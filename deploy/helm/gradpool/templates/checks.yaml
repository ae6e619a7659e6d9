{{- /* Refuses values that would expose the models, or strand their checkpoints. */ -}}

{{- if not .Values.image.repository }}
{{- fail "set image.repository to where you have pushed the image of deploy/Dockerfile" }}
{{- end }}

{{- with .Values.security }}
{{- if and .insecure (or .tlsSecret .tokenSecret) }}
{{- fail "security.insecure turns TLS and the token off; unset either it or the Secrets" }}
{{- end }}
{{- if not (or .insecure (and .tlsSecret .tokenSecret)) }}
{{- fail "set security.tlsSecret and security.tokenSecret, or security.insecure=true to let whoever can reach a shard read and change everything" }}
{{- end }}
{{- end }}

{{- $name := include "gradpool.name" . }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $before := int (index .metadata.annotations "gradpool/shards") }}
{{- if ne $before (int $.Values.shards) }}
{{- if .spec.volumeClaimTemplates }}
{{- fail (printf "each of the %d shards has a volume of its own, so %d shards could not read their checkpoints; the number can change only with persistence.sharedClaim" $before (int $.Values.shards)) }}
{{- end }}
{{- if or .spec.replicas .status.replicas }}
{{- fail (printf "the number of shards can change only while none runs; first: kubectl scale --namespace %s statefulset/%s --replicas=0" $.Release.Namespace $name) }}
{{- end }}
{{- end }}
{{- end }}
