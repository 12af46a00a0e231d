# Runs the stage nightly on Kubernetes 1.31 or later, and retries it on exit 5 or when its pod is evicted.
# Build the image yourself, with `pip install ".[s3]"` and the config.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: lda-nightly
spec:
  schedule: "15 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      podFailurePolicy:
        rules:  # the first matching rule applies
          - action: Ignore  # evicted or preempted, with any exit code: start another pod
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          - action: FailJob
            onExitCodes: {containerName: lda-stage, operator: NotIn, values: [5]}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: lda-stage
              image: registry.example/lda-stage:0.3.0
              command: [lda-stage, run, /etc/lda/nightly.yaml]
              env:
                - {name: LDA_DATA, value: "s3://my-bucket/events"}
                - {name: LDA_OUTPUT, value: "s3://my-bucket/lda"}
              resources:
                limits: {cpu: "2", memory: 2Gi}  # these set the default worker count and memory limit
