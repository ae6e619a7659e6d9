{{- define "gradpool.workerPod" -}}
{{- $secure := not .Values.security.insecure -}}
{{- $worker := .Values.worker -}}
metadata:
  labels:
    {{- include "gradpool.labels" . | nindent 4 }}
    app.kubernetes.io/component: worker
spec:
  {{- include "gradpool.podBasics" (list . $worker) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: worker
      image: {{ quote $worker.image }}
      {{- with $worker.command }}
      command: {{ toJson . }}
      {{- end }}
      env:
        {{- include "gradpool.clientEnv" . | nindent 8 }}
        {{- range $worker.env }}
        - {{ toJson . }}
        {{- end }}
      resources: {{ toJson $worker.resources }}
      securityContext: {{ toJson $worker.securityContext }}
      volumeMounts:
        {{- if $secure }}
        - {name: gradpool-secrets, mountPath: /etc/gradpool, readOnly: true}
        {{- end }}
        {{- range $worker.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    {{- if $secure }}
    {{- include "gradpool.secretsVolume" (list . "ca.crt") | nindent 4 }}
    {{- end }}
    {{- range $worker.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end -}}

{{- if .Values.worker.image }}
{{- $pod := include "gradpool.workerPod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # Neither a Job's pods nor its limit can be changed, so others make another Job.
  name: {{ printf "%s-worker-%s" (include "gradpool.name" .) (printf "%s %d" $pod (int .Values.worker.backoffLimit) | sha256sum | trunc 8) | quote }}
  labels:
    {{- include "gradpool.labels" . | nindent 4 }}
    app.kubernetes.io/component: worker
spec:
  # With an index, a worker is replaced until it has ended well, whatever has become of the others.
  completionMode: Indexed
  completions: {{ max 1 (int .Values.worker.replicas) }}
  parallelism: {{ max 1 (int .Values.worker.replicas) }}
  suspend: {{ eq (int .Values.worker.replicas) 0 }}
  backoffLimitPerIndex: {{ int .Values.worker.backoffLimit }}
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    {{- $pod | nindent 4 }}
{{- end }}
