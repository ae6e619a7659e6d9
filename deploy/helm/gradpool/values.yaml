image:
  # Required: where you have pushed the image of deploy/Dockerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# Names of Secrets.
imagePullSecrets: []

shards: 3
clusterDomain: cluster.local

# Either name both Secrets, or set insecure.
security:
  # Has tls.crt, tls.key and ca.crt. The certificate is for *.NAME.NAMESPACE.svc.cluster.local.
  tlsSecret: ""
  # Has the key "token".
  tokenSecret: ""
  # Lets whoever can reach a shard read and change everything.
  insecure: false

checkpointEvery: 60s
# A shard that is told to stop first has the cluster write a checkpoint, and keeps trying for this
# long. It goes as soon as that is written.
terminationGracePeriodSeconds: 1800
# How long a shard may take before it listens. A lone one restores its checkpoint first.
startupSeconds: 600

persistence:
  # Each shard gets a volume of this size and class.
  size: 20Gi
  storageClass: ""
  # Or all share this ReadWriteMany claim, and then their number can change.
  sharedClaim: ""

# Whoever can reach this port sees names and progress, though no weights. It has neither TLS nor a
# token, so the chart passes --insecure-metrics.
metrics:
  enabled: false
  port: 9741

# More flags for `gradpool serve`.
extraArgs: []
# The daemon keeps to 80% of its memory limit.
resources:
  requests: {cpu: "1", memory: 4Gi}
  limits: {memory: 4Gi}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}

# With an image, a Job runs the workers. They are given the address, the token and the CA.
worker:
  image: ""
  # By default the image's.
  command: []
  replicas: 4
  # Failures after which one worker is given up. Pre-emptions and evictions do not count.
  backoffLimit: 20
  env: []
  resources: {}
  securityContext:
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
