# Replays a trace from inside the cluster, and puts the result in a bucket. Change the image, the URLs and the secret.
apiVersion: batch/v1
kind: Job
metadata:
  name: replay
spec:
  backoffLimit: 0  # a second try would send the load again
  activeDeadlineSeconds: 7200
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # a run that is stopped still writes and uploads what it has measured
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: replay
          image: registry.example.com/replay:0.2.0
          args:
            - run
            - s3://benchmarks/traces/chat.parquet
            - --url=http://model-server:8000
            - --output=s3://benchmarks/results/$(POD).parquet
            - --wait=10min
            - --concurrency=32
            - --slo=p95_ttft=2s
          env:
            - name: POD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          envFrom:
            - secretRef:
                name: replay  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION, and any OPENAI_API_KEY
          resources:  # whole cores, and no more than were asked for: a throttled client sends late
            requests:
              cpu: "2"
              memory: 2Gi
            limits:
              cpu: "2"
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: scratch
          emptyDir: {}
