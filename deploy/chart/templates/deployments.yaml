{{- $anyAddress := ternary "[::]" "0.0.0.0" .Values.ipv6 }}
{{- $services := include "offramp.services" . | fromYaml }}
{{- /* The fall-back and the uninstall take the shard from these values. Set elsewhere, they would unhook other shards. */}}
{{- $extras := list .Values.orchestrator.extraArgs .Values.orchestrator.env | toJson }}
{{- if regexMatch `"(--cluster-selector|--namespaces|OFFRAMP_CLUSTER_SELECTOR|OFFRAMP_NAMESPACES)[="]` $extras }}
{{- fail "choose the Clusters with the values clusterSelector and namespaces, not in orchestrator.extraArgs or orchestrator.env" }}
{{- end }}
{{- range $name, $program := include "offramp.programs" . | fromYaml }}
{{- $id := list $ $name }}
{{- $isService := hasKey $services $name }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "offramp.metadata" $id | nindent 2 }}
  {{- $role := ternary dict (dict "eks.amazonaws.com/role-arn" $program.roleARN) (empty $program.roleARN) }}
  {{- /* `kubectl offramp fall-back` keeps to this shard, whoever runs it. */}}
  {{- $shard := dict "namespaces" (default list $.Values.namespaces) "clusterSelector" (default "" $.Values.clusterSelector) }}
  {{- $own := ternary (dict "offramp.dev/shard" (toJson $shard)) $role (eq $name "orchestrator") }}
  annotations: {{ merge $own $program.serviceAccountAnnotations | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "offramp.metadata" $id | nindent 2 }}
spec:
  replicas: {{ $program.replicas }}
  selector:
    matchLabels:
      {{- include "offramp.selector" $id | nindent 6 }}
  template:
    metadata:
      {{- include "offramp.podMetadata" (list $ $name $program) | nindent 6 }}
    spec:
      serviceAccountName: offramp-{{ $name }}
      {{- include "offramp.pod" (list $ $program) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "offramp.selector" $id | nindent 14 }}
      containers:
        - name: {{ $name }}
          {{- include "offramp.container" $ | nindent 10 }}
          command: [offramp-{{ $name }}]
          args:
            - "--admin-listen={{ $anyAddress }}:7480"
            {{- if $isService }}
            - "--listen={{ $anyAddress }}:7400"
            - --tls-cert-file=/etc/offramp/tls.crt
            - --tls-key-file=/etc/offramp/tls.key
            {{- else }}
            {{- range keys $services | sortAlpha }}
            - --{{ . }}=https://offramp-{{ . }}.{{ $.Release.Namespace }}.svc:7400
            {{- end }}
            - --ca-file=/etc/offramp/ca.crt
            - --token-file=/etc/offramp/token
            - --unreachable-cluster-timeout={{ $program.unreachableClusterTimeout }}
            - --fallback-after={{ $program.fallbackAfter }}
            {{- with $.Values.clusterSelector }}
            - {{ printf "--cluster-selector=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- if and $.Values.namespaces (has $name (list "orchestrator" "infra-teardown")) }}
            - --namespaces={{ join "," $.Values.namespaces }}
            {{- end }}
            {{- with $program.capaNamespace }}
            - --capa-namespace={{ . }}
            {{- end }}
            {{- range $program.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- with $.Values.otlpEndpoint }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
            {{- end }}
            {{- with $.Values.logFilter }}
            - {name: RUST_LOG, value: {{ quote . }}}
            {{- end }}
            {{- range $program.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: admin, containerPort: 7480}
            {{- if $isService }}
            - {name: grpc, containerPort: 7400}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 45
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
          resources: {{ toJson $program.resources }}
          volumeMounts:
            - {name: credentials, mountPath: /etc/offramp, readOnly: true}
            {{- range concat (default list $.Values.extraVolumeMounts) (default list $program.extraVolumeMounts) }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: credentials
          projected:
            # The Pod has one user, and with no fsGroup that is not in the files' group.
            defaultMode: 0444
            sources:
              - secret:
                  name: {{ include "offramp.tlsSecret" $ }}
                  items:
                    {{- range ternary (list "tls.crt" "tls.key") (list "ca.crt") $isService }}
                    - {key: {{ . }}, path: {{ . }}}
                    {{- end }}
              {{- if not $isService }}
              - serviceAccountToken: {audience: offramp, expirationSeconds: 3600, path: token}
              {{- end }}
        {{- range concat (default list $.Values.extraVolumes) (default list $program.extraVolumes) }}
        - {{ toJson . }}
        {{- end }}
{{- if $.Values.disruptionBudgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "offramp.metadata" $id | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "offramp.selector" $id | nindent 6 }}
{{- end }}
{{- end }}
