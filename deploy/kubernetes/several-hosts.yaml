# A server of eight ranks on two hosts. One pod without GPUs has the coordinator and, beside it,
# mpirun, which starts the workers in the hosts' pods through ssh. It needs the image of
# deploy/Dockerfile, a ReadOnlyMany claim named `models` with the checkpoint, and these secrets:
#
#   lockstep keygen worker-key && ssh-keygen -t ed25519 -N '' -f ssh-key
#   echo "* $(cat ssh-key.pub)" >known-hosts
#   kubectl create secret generic lockstep-group --from-file=worker-key --from-file=ssh-key \
#       --from-file=ssh-key.pub --from-file=known-hosts
#   kubectl create secret generic lockstep --from-literal=api-key="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kubernetes/several-hosts.yaml
#
# Between the hosts NCCL needs RDMA, or it falls back on TCP, which is far slower:
# - Change rdma/hca below to the resource that your RDMA device plugin offers. Without RDMA, remove it.
# - Let the nodes' container runtime lock memory without limit: LimitMEMLOCK=infinity in its systemd
#   unit. A pod cannot ask for that, and IPC_LOCK has no effect for a user other than root.
# - `kubectl exec lockstep-host-0 -- lockstep doctor` shows the limit that the pod got.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-coordinator
spec:
  replicas: 1
  strategy:
    type: Recreate # The hosts serve one coordinator at a time.
  selector:
    matchLabels: {app: lockstep-group, role: coordinator}
  template:
    metadata:
      labels: {app: lockstep-group, role: coordinator}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false # They would set LOCKSTEP_PORT to a URL.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # above preStop and --shutdown-timeout together
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: lockstep:0.1.0
          args: [serve, /models/llama, --served-model-name=llama, --tp=8, --device=cuda,
                 --workers=external, "--coordinator=0.0.0.0:29500",
                 --worker-key-file=/keys/worker-key]
          env:
            - name: LOCKSTEP_API_KEY
              valueFrom:
                secretKeyRef: {name: lockstep, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: steps, containerPort: 29500}
          resources:
            requests: {cpu: 2, memory: 4Gi}
          startupProbe: # half an hour for the hosts to come and load
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe: # passes while workers restart, so that open streams go on
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 1
          lifecycle:
            preStop: # Requests still come until every proxy has dropped the pod.
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}

        # As a container's first process, the shell does not get SIGTERM, so the workers stay for the
        # drain. The loop ends when the coordinator dismisses them. It is here, and not left to
        # Kubernetes, whose back-off would make each pause longer.
        - name: mpirun
          image: lockstep:0.1.0
          command:
            - sh
            - -c
            - |
              until mpirun -np 8 --hostfile /etc/ssh/hostfile --bind-to none -x LD_LIBRARY_PATH \
                  --mca orte_keep_fqdn_hostnames true \
                  lockstep worker --coordinator "$POD_IP:29500" --worker-key-file /keys/worker-key
              do
                  sleep 1
              done
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys}
            - {name: ssh, mountPath: /etc/ssh}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: keys, secret: {secretName: lockstep-group, defaultMode: 0440}}
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: ssh, configMap: {name: lockstep-ssh}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lockstep-host
spec:
  replicas: 2
  serviceName: lockstep-hosts
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: lockstep-group, role: host}
  template:
    metadata:
      labels: {app: lockstep-group, role: host}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: host
          image: lockstep:0.1.0
          command: [tini, --, /usr/sbin/sshd, -D, -e]
          ports:
            - {name: ssh, containerPort: 2222}
          resources:
            requests: {cpu: 8, memory: 32Gi}
            limits: {nvidia.com/gpu: 4, rdma/hca: 1}
          readinessProbe: # The pod's name resolves once this passes.
            tcpSocket: {port: ssh}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: ssh, mountPath: /etc/ssh}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: keys, secret: {secretName: lockstep-group, defaultMode: 0440}}
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: ssh, configMap: {name: lockstep-ssh}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}} # NCCL needs more than the default 64 MiB.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: lockstep-ssh
data:
  hostfile: |
    lockstep-host-0.lockstep-hosts slots=4
    lockstep-host-1.lockstep-hosts slots=4
  # One key stands for the group, on both ends.
  ssh_config: |
    Port 2222
    IdentityFile /keys/ssh-key
    UserKnownHostsFile /keys/known-hosts
    BatchMode yes
    ConnectTimeout 5
    ServerAliveInterval 5
  sshd_config: |
    Port 2222
    HostKey /keys/ssh-key
    AuthorizedKeysFile /keys/ssh-key.pub
    AuthenticationMethods publickey
    StrictModes no
    PidFile none
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-hosts
spec:
  clusterIP: None
  selector: {app: lockstep-group, role: host}
  ports:
    - {name: ssh, port: 2222}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-coordinator
spec:
  selector: {app: lockstep-group, role: coordinator}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# MPI and NCCL check no credentials, so other pods may reach the API alone. This does not filter RDMA.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep-group
spec:
  podSelector:
    matchLabels: {app: lockstep-group}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: lockstep-group}
    - ports:
        - port: http
