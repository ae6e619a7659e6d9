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

{{- with .Values.etcd }}
{{- if not $.Values.standbys.enabled }}
{{- if compact (values .) }}
{{- fail "etcd is only for standbys; set standbys.enabled=true, or unset etcd's values" }}
{{- end }}
{{- else if not .endpoints }}
{{- fail "standbys need an etcd; set etcd.endpoints" }}
{{- else if $.Values.persistence.sharedClaim }}
{{- fail "with standbys each daemon needs a volume of its own; unset persistence.sharedClaim" }}
{{- else if ne (empty .user) (empty .passwordSecret) }}
{{- fail "set both etcd.user and etcd.passwordSecret, or neither" }}
{{- else if not .caSecret }}
{{- if or .certSecret (contains "https://" (join "," .endpoints)) }}
{{- fail "TLS to etcd needs etcd.caSecret" }}
{{- else if and .user (not $.Values.security.insecure) }}
{{- fail "etcd's password would travel in plain text; set etcd.caSecret" }}
{{- end }}
{{- end }}
{{- end }}

{{- $name := include "gradpool.name" . }}
{{- $switch := "standbys.enabled cannot change, because the daemons would get other volumes, without their checkpoints" }}
{{- $before := lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-0" $name) | dig "metadata" "annotations" dict }}
{{- if hasKey $before "gradpool/cluster" }}
{{- if not $.Values.standbys.enabled }}
{{- fail $switch }}
{{- end }}
{{- if ne (int (index $before "gradpool/shards")) (int $.Values.shards) }}
{{- fail "with standbys the number of shards cannot change, because each daemon has a volume of its own" }}
{{- end }}
{{- if ne (index $before "gradpool/cluster") (include "gradpool.cluster" $) }}
{{- fail "etcd.cluster cannot change in an upgrade, which would give each shard two primaries; uninstall first, which keeps the volumes" }}
{{- end }}
{{- end }}

{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- if $.Values.standbys.enabled }}
{{- fail $switch }}
{{- end }}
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
