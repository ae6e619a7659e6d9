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

{{/* Takes a list of the root context and the end of a pod's name: its shard's number, and with
standbys a dash and its own. */}}
{{- define "gradpool.address" -}}
{{ include "gradpool.name" (first .) }}-{{ last . }}.{{ include "gradpool.domain" (first .) }}:7411
{{- end -}}

{{- define "gradpool.addresses" -}}
{{- range $shard := until (int .Values.shards) -}}
{{ if $shard }},{{ end }}{{ include "gradpool.address" (list $ $shard) }}
{{- end -}}
{{- end -}}

{{/* With standbys either daemon of shard 0 tells a client of all the rest. */}}
{{- define "gradpool.clientAddress" -}}
{{- if .Values.standbys.enabled -}}
{{ include "gradpool.address" (list . "0-0") }},{{ include "gradpool.address" (list . "0-1") }}
{{- else -}}
{{ include "gradpool.address" (list . 0) }}
{{- end -}}
{{- end -}}

{{- define "gradpool.cluster" -}}
{{ .Values.etcd.cluster | default (printf "%s.%s" .Release.Namespace (include "gradpool.name" .)) }}
{{- end -}}

{{/* Takes a list of the root context and a shard's number. Selects the daemons of one StatefulSet. */}}
{{- define "gradpool.setLabels" -}}
{{ include "gradpool.shardLabels" (first .) }}
{{- if (first .).Values.standbys.enabled }}
gradpool/shard: {{ last . | quote }}
{{- end }}
{{- end -}}

{{/* Takes the same list. The user's affinity, and the rule that keeps a shard's daemons apart. */}}
{{- define "gradpool.pairAffinity" -}}
{{- $values := (first .).Values -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $selector := dict "matchLabels" (include "gradpool.setLabels" . | fromYaml) -}}
{{- $apart := dict "labelSelector" $selector "topologyKey" $values.standbys.topologyKey -}}
{{- $affinity := deepCopy ($values.affinity | default dict) -}}
{{- $anti := $affinity.podAntiAffinity | default dict -}}
{{- $_ := set $anti $required (append (get $anti $required | default list) $apart) -}}
{{- set $affinity "podAntiAffinity" $anti | toJson -}}
{{- end -}}

{{/* The sources of a projected volume, or nothing if etcd needs no Secret. */}}
{{- define "gradpool.etcdSecrets" -}}
{{- with .Values.etcd.caSecret }}
- secret:
    name: {{ quote . }}
    items:
      - {key: ca.crt, path: ca.crt}
{{- end }}
{{- with .Values.etcd.certSecret }}
- secret:
    name: {{ quote . }}
    items:
      - {key: tls.crt, path: tls.crt}
      - {key: tls.key, path: tls.key}
{{- end }}
{{- with .Values.etcd.passwordSecret }}
- secret:
    name: {{ quote . }}
    items:
      - {key: password, path: password}
{{- end }}
{{- end -}}

{{/* What a client needs, be it a worker or `gradpool status` in a shard's pod. */}}
{{- define "gradpool.clientEnv" -}}
- name: GRADPOOL_ADDRESS
  value: {{ include "gradpool.clientAddress" . | quote }}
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
