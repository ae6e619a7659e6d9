{{/* Short enough for the Job's suffix. Long names that differ stay different. */}}
{{- define "gradpool.name" -}}
{{- $name := ternary .Release.Name (printf "%s-gradpool" .Release.Name) (contains "gradpool" .Release.Name) -}}
{{- if gt (len $name) 45 -}}
{{- $name = printf "%s-%s" (trunc 36 $name) (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* No version is among them, because they go where nothing may change. */}}
{{- define "gradpool.labels" -}}
app.kubernetes.io/name: gradpool
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "gradpool.shardLabels" -}}
{{ include "gradpool.labels" . }}
app.kubernetes.io/component: shard
{{- end -}}

{{- define "gradpool.domain" -}}
{{ include "gradpool.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{/* Takes a list of the root context and a shard's number. */}}
{{- define "gradpool.address" -}}
{{ include "gradpool.name" (first .) }}-{{ last . }}.{{ include "gradpool.domain" (first .) }}:7411
{{- end -}}

{{- define "gradpool.addresses" -}}
{{- range $shard := until (int .Values.shards) -}}
{{ if $shard }},{{ end }}{{ include "gradpool.address" (list $ $shard) }}
{{- end -}}
{{- end -}}

{{/* What a client needs, be it a worker or `gradpool status` in a shard's pod. */}}
{{- define "gradpool.clientEnv" -}}
- name: GRADPOOL_ADDRESS
  value: {{ include "gradpool.address" (list . 0) | quote }}
{{- if not .Values.security.insecure }}
- name: GRADPOOL_TOKEN_FILE
  value: /etc/gradpool/token
- name: GRADPOOL_CA_FILE
  value: /etc/gradpool/ca.crt
{{- end }}
{{- end -}}

{{/* Takes a list of the root context and the keys of the TLS Secret that the pod may see. */}}
{{- define "gradpool.secretsVolume" -}}
{{- $security := (first .).Values.security -}}
- name: gradpool-secrets
  projected:
    sources:
      - secret:
          name: {{ $security.tokenSecret | quote }}
          items:
            - {key: token, path: token}
      - secret:
          name: {{ $security.tlsSecret | quote }}
          items:
            {{- range rest . }}
            - {key: {{ . }}, path: {{ . }}}
            {{- end }}
{{- end -}}

{{/* Takes a list of the root context and the values that say where the pod may run. */}}
{{- define "gradpool.podBasics" -}}
automountServiceAccountToken: false
{{- /* Or a Service would add variables whose names begin with GRADPOOL_. */}}
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}
