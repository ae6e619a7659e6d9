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
  # A Job's pods cannot be changed, so other pods make another Job.
  name: {{ printf "%s-worker-%s" (include "gradpool.name" .) (sha256sum $pod | trunc 8) | quote }}
  labels:
    {{- include "gradpool.labels" . | nindent 4 }}
    app.kubernetes.io/component: worker
spec:
  # With no number of completions, the Job is done when its workers have ended, one of them well.
  parallelism: {{ int .Values.worker.replicas }}
  backoffLimit: {{ int .Values.worker.backoffLimit }}
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    {{- $pod | nindent 4 }}
{{- end }}
