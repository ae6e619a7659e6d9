{{- /* One for all shards, or with standbys one for each: its pods are then replaced one at a time,
and have a label by which to keep them apart. */ -}}
{{- $secure := not .Values.security.insecure -}}
{{- $paired := .Values.standbys.enabled -}}
{{- $etcdSecrets := include "gradpool.etcdSecrets" . | trim -}}
{{- range $shard := until (ternary (int .Values.shards) 1 $paired) }}
{{- with $ }}
{{- $placement := pick .Values "nodeSelector" "tolerations" "affinity" }}
{{- if $paired }}
{{- $_ := set $placement "affinity" (include "gradpool.pairAffinity" (list . $shard) | fromJson) }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: "{{ include "gradpool.name" . }}{{ if $paired }}-{{ $shard }}{{ end }}"
  labels:
    {{- include "gradpool.setLabels" (list . $shard) | nindent 4 }}
  annotations:
    gradpool/shards: {{ .Values.shards | quote }}
    {{- if $paired }}
    gradpool/cluster: {{ include "gradpool.cluster" . | quote }}
    {{- end }}
spec:
  serviceName: {{ include "gradpool.name" . | quote }}
  replicas: {{ ternary 2 .Values.shards $paired }}
  # The shards restore together, so none can wait for another to be done.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "gradpool.setLabels" (list . $shard) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gradpool.setLabels" (list . $shard) | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "gradpool.podBasics" (list . $placement) | nindent 6 }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gradpool
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --listen=0.0.0.0:7411
            - --data-dir=/data
            - {{ printf "--checkpoint-every=%s" .Values.checkpointEvery | quote }}
            {{- if $paired }}
            - --shard-count={{ .Values.shards }}
            - --shard={{ $shard }}
            - --advertise={{ include "gradpool.address" (list . (printf "%d-$(POD_INDEX)" $shard)) }}
            - {{ printf "--etcd=%s" (join "," .Values.etcd.endpoints) | quote }}
            - {{ printf "--cluster=%s" (include "gradpool.cluster" .) | quote }}
            {{- if .Values.etcd.caSecret }}
            - --etcd-ca=/etc/gradpool-etcd/ca.crt
            {{- end }}
            {{- if .Values.etcd.certSecret }}
            - --etcd-cert=/etc/gradpool-etcd/tls.crt
            - --etcd-key=/etc/gradpool-etcd/tls.key
            {{- end }}
            {{- with .Values.etcd.user }}
            - {{ printf "--etcd-user=%s" . | quote }}
            - --etcd-password-file=/etc/gradpool-etcd/password
            {{- end }}
            {{- else }}
            - --shards={{ include "gradpool.addresses" . }}
            - --shard=$(POD_INDEX)
            {{- end }}
            {{- if $secure }}
            - --tls-cert=/etc/gradpool/tls.crt
            - --tls-key=/etc/gradpool/tls.key
            - --tls-ca=/etc/gradpool/ca.crt
            - --token-file=/etc/gradpool/token
            {{- else }}
            - --insecure
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics=0.0.0.0:{{ .Values.metrics.port }}
            - --insecure-metrics
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            {{- include "gradpool.clientEnv" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7411}
            {{- if .Values.metrics.enabled }}
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
            {{- end }}
          # What restarts a daemon asks of it alone, or one that is down would take the others along.
          # Kubernetes' gRPC probes do not speak TLS.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 1
            failureThreshold: {{ int .Values.startupSeconds }}
          readinessProbe:
            {{- if $paired }}
            # It is the primary, or a standby that could take over. Updates and evictions wait for that.
            # Without etcd none can take over, and one that calls itself the primary may be deposed.
            exec:
              command:
                - sh
                - -c
                - |
                  own={{ include "gradpool.address" (list . (printf "%d-$POD_INDEX" $shard)) }}
                  gradpool status --json --timeout=5s "$own" | tr -d ' \n' | grep -vF '"etcdat' |
                    grep -qF -e "\"$own\",\"up\":true" -e "\"$own\",\"ready\":true"
            timeoutSeconds: 10
            failureThreshold: 1
            {{- else }}
            tcpSocket: {port: grpc}
            {{- end }}
          livenessProbe:
            tcpSocket: {port: grpc}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- if $secure }}
            - {name: gradpool-secrets, mountPath: /etc/gradpool, readOnly: true}
            {{- end }}
            {{- if $etcdSecrets }}
            - {name: etcd-secrets, mountPath: /etc/gradpool-etcd, readOnly: true}
            {{- end }}
      volumes:
        {{- with .Values.persistence.sharedClaim }}
        - name: data
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- if $secure }}
        {{- include "gradpool.secretsVolume" (list . "ca.crt" "tls.crt" "tls.key") | nindent 8 }}
        {{- end }}
        {{- with $etcdSecrets }}
        - name: etcd-secrets
          projected:
            sources:
              {{- . | nindent 14 }}
        {{- end }}
  {{- if not .Values.persistence.sharedClaim }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.persistence.size }}}
  {{- end }}
{{- end }}
{{- end }}
