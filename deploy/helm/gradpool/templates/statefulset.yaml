{{- $secure := not .Values.security.insecure -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "gradpool.name" . | quote }}
  labels:
    {{- include "gradpool.shardLabels" . | nindent 4 }}
  annotations:
    gradpool/shards: {{ .Values.shards | quote }}
spec:
  serviceName: {{ include "gradpool.name" . | quote }}
  replicas: {{ .Values.shards }}
  # The shards restore together, so none can wait for another to be done.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "gradpool.shardLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gradpool.shardLabels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "gradpool.podBasics" (list . .Values) | nindent 6 }}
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
            - --shards={{ include "gradpool.addresses" . }}
            - --shard=$(POD_INDEX)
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
          # These ask of this shard alone, or one that is down would have the others restarted.
          # Kubernetes' gRPC probes do not speak TLS.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 1
            failureThreshold: {{ int .Values.startupSeconds }}
          readinessProbe:
            tcpSocket: {port: grpc}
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
      volumes:
        {{- with .Values.persistence.sharedClaim }}
        - name: data
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- if $secure }}
        {{- include "gradpool.secretsVolume" (list . "ca.crt" "tls.crt" "tls.key") | nindent 8 }}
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
