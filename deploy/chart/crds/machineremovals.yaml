---
# Generated from the Rust type by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: machineremovals.offramp.dev
spec:
  group: offramp.dev
  names:
    categories:
    - offramp
    kind: MachineRemoval
    plural: machineremovals
    singular: machineremoval
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.namespace
      name: Machine-Namespace
      type: string
    - jsonPath: .spec.cluster
      name: Cluster
      type: string
    - jsonPath: .spec.machine
      name: Machine
      type: string
    - jsonPath: .status.step
      name: Step
      type: string
    - jsonPath: .status.outcome
      name: Outcome
      type: string
    - jsonPath: .status.blockers[0].reason
      name: Blocker
      type: string
    - jsonPath: .status.node
      name: Node
      priority: 1
      type: string
    - jsonPath: .status.traceID
      name: Trace
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The record of one Machine's removal.
        properties:
          spec:
            description: Which Machine is leaving. The record's name is that Machine's UID.
            properties:
              cluster:
                type: string
              infrastructure:
                description: The Machine's infrastructureRef, which is still needed once the Machine is gone.
                properties:
                  apiGroup:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                required:
                - apiGroup
                - kind
                - name
                type: object
              machine:
                type: string
              machineDeployment:
                description: The MachineDeployment that the Machine belonged to, if any.
                type: string
              machineUID:
                type: string
              mode:
                enum:
                - observe
                - manage
                type: string
              namespace:
                description: The namespace of the Cluster and the Machine.
                type: string
              traceparent:
                default: ""
                description: The W3C trace context that every span of this removal descends from.
                type: string
            required:
            - cluster
            - infrastructure
            - machine
            - machineUID
            - mode
            - namespace
            type: object
          status:
            nullable: true
            properties:
              ahead:
                description: The Machine is not deleted yet, and its Node is drained ahead of that.
                type: boolean
              blockerCount:
                default: 0
                format: uint32
                minimum: 0.0
                type: integer
              blockers:
                description: At most 20, of blockerCount.
                items:
                  description: One thing that holds a removal up.
                  properties:
                    causes:
                      items:
                        properties:
                          kind:
                            type: string
                          name:
                            type: string
                          namespace:
                            type: string
                        required:
                        - kind
                        - name
                        type: object
                      type: array
                    deleteTime:
                      description: When a hard deadline deletes the pod.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      type: string
                    object:
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    owner:
                      nullable: true
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    reason:
                      description: A typed reason, such as BudgetSpent.
                      type: string
                    remedy:
                      type: string
                    since:
                      description: MicroTime is version of Time with microsecond level precision.
                      format: date-time
                      nullable: true
                      type: string
                    waitingCanHelp:
                      type: boolean
                  required:
                  - message
                  - object
                  - reason
                  - remedy
                  - waitingCanHelp
                  type: object
                type: array
              clocks:
                description: |-
                  How much of the Machine's timeouts and of a hard deadline is used up. Only time during which drain
                  was demonstrably working counts.
                properties:
                  drainSeconds:
                    default: 0
                    format: uint32
                    minimum: 0.0
                    type: integer
                  volumeWaitSeconds:
                    default: 0
                    format: uint32
                    minimum: 0.0
                    type: integer
                type: object
              completionTime:
                description: MicroTime is version of Time with microsecond level precision.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: Finished and Blocked.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              drain:
                description: Set before the first pod is touched.
                nullable: true
                properties:
                  podsGoneTime:
                    description: MicroTime is version of Time with microsecond level precision.
                    format: date-time
                    nullable: true
                    type: string
                  returns:
                    additionalProperties:
                      format: uint32
                      minimum: 0.0
                      type: integer
                    description: For each workload, how many pods came back and were evicted again.
                    type: object
                  startTime:
                    description: MicroTime is version of Time with microsecond level precision.
                    format: date-time
                    type: string
                required:
                - startTime
                type: object
              ending:
                description: The removal ends once it has cleaned up.
                type: boolean
              failingSince:
                description: Since when the hook has stayed with no evidence that drain is working.
                format: date-time
                nullable: true
                type: string
              forced:
                description: >-
                  Pods that were deleted past their budget or by fencing, or whose grace period
                  was cut. At most 250.
                items:
                  properties:
                    budgets:
                      items:
                        properties:
                          kind:
                            type: string
                          name:
                            type: string
                          namespace:
                            type: string
                        required:
                        - kind
                        - name
                        type: object
                      type: array
                    gracePeriodSeconds:
                      description: "Set if a hard deadline cut the pod's grace period: what it got."
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    method:
                      description: BudgetOverridden, Fenced or GraceCut.
                      type: string
                    pod:
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    unconfirmed:
                      description: >-
                        A pod is listed before it is forced. This is set until drain reports that it
                        was.
                      type: boolean
                  required:
                  - method
                  - pod
                  type: object
                type: array
              freed:
                description: Pods and VolumeAttachments of the dead Node that were deleted. At most 250.
                items:
                  properties:
                    kind:
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                  required:
                  - kind
                  - name
                  type: object
                type: array
              handover:
                description: Set before the hook comes off.
                nullable: true
                properties:
                  drained:
                    default: false
                    description: offramp saw the drain through, so Cluster API only checks it.
                    type: boolean
                  dueToTrouble:
                    description: offramp fell back, or could not reach the workload API.
                    type: boolean
                  excludeDrain:
                    default: false
                    type: boolean
                  excludeVolumeWait:
                    default: false
                    type: boolean
                  leftToClusterApi:
                    description: The drain is still to be done, by Cluster API and by its own rules.
                    type: boolean
                type: object
              ignoredSettings:
                description: What is wrong with each setting of the Cluster or the Machine that was ignored.
                items:
                  type: string
                type: array
              instanceGoneTime:
                description: When offramp saw proof that the instance is gone.
                format: date-time
                nullable: true
                type: string
              left:
                description: Pods and volumes that were left on the Node. At most 250.
                items:
                  properties:
                    kind:
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                  required:
                  - kind
                  - name
                  type: object
                type: array
              losses:
                description: >-
                  Pods that the removal loses, whose local data it loses, or that went down with
                  the instance. At most 250.
                items:
                  properties:
                    lostForGood:
                      description: Nothing recreates the pod.
                      type: boolean
                    lostVolumes:
                      description: The emptyDir volumes that are lost.
                      items:
                        type: string
                      type: array
                    pod:
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    withInstance:
                      description: The pod had not left when its instance went.
                      type: boolean
                  required:
                  - pod
                  type: object
                type: array
              node:
                type: string
              nodeCheckedTime:
                description: When drain last saw that no other instance had the Node's name.
                format: date-time
                nullable: true
                type: string
              nodeDeletionAttempts:
                default: 0
                format: uint32
                minimum: 0.0
                type: integer
              nodeMismatch:
                description: Drain found another instance under the Node's name, and has not taken that back.
                type: boolean
              nodeSeenDead:
                description: >-
                  The Node was Ready=Unknown when it was last seen. That is the second sign that
                  its instance is gone.
                type: boolean
              outcome:
                description: "How it went, once it is finished: Clean, or a list such as \"Forced, Lost\"."
                type: string
              plan:
                description: What the drain was going to do with each pod. At most 250.
                items:
                  properties:
                    action:
                      description: Evict, WaitForCompletion, StopLast or Skip.
                      type: string
                    lostForGood:
                      default: false
                      description: Nothing recreates the pod.
                      type: boolean
                    lostVolumes:
                      description: The emptyDir volumes that are lost.
                      items:
                        type: string
                      type: array
                    order:
                      default: 0
                      format: int32
                      type: integer
                    owner:
                      nullable: true
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    pod:
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    why:
                      type: string
                  required:
                  - action
                  - pod
                  type: object
                type: array
              providerID:
                type: string
              requests:
                description: What was asked for on this one Machine, and when. The last 20.
                items:
                  description: An annotation of the Machine that changed how its removal went.
                  properties:
                    annotation:
                      type: string
                    time:
                      description: >-
                        When `kubectl offramp force` was run, or else when offramp first saw the
                        annotation.
                      format: date-time
                      type: string
                    value:
                      type: string
                  required:
                  - annotation
                  - time
                  - value
                  type: object
                type: array
              resumeState:
                description: The state that a pause interrupted.
                enum:
                - Pending
                - Queued
                - OtherHooks
                - Checking
                - Draining
                - VolumeWait
                - LoadBalancerWait
                - CleanUp
                - InstanceDeletion
                - NodeDeletion
                - Settling
                - Finished
                - Observing
                - Paused
                - Held
                - DrainedAhead
                - TakingBack
                - null
                nullable: true
                type: string
              settled:
                description: The removal has given up its slot for good.
                type: boolean
              settlingSince:
                description: "Set while the removal keeps its slot for the pods that it moved: since when the drain has been over."
                format: date-time
                nullable: true
                type: string
              state:
                description: Absent in a record of version 0.1.0, whose other fields imply it.
                enum:
                - Pending
                - Queued
                - OtherHooks
                - Checking
                - Draining
                - VolumeWait
                - LoadBalancerWait
                - CleanUp
                - InstanceDeletion
                - NodeDeletion
                - Settling
                - Finished
                - Observing
                - Paused
                - Held
                - DrainedAhead
                - TakingBack
                - null
                nullable: true
                type: string
              step:
                default: Pending
                description: A line of a removal's timeline.
                enum:
                - Pending
                - DrainAhead
                - OtherHooks
                - Drain
                - VolumeWait
                - LoadBalancerWait
                - TargetWait
                - InstanceDeletion
                - NodeDeletion
                - Finished
                type: string
              steps:
                description: The timeline.
                items:
                  properties:
                    endTime:
                      description: MicroTime is version of Time with microsecond level precision.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      type: string
                    name:
                      description: A line of a removal's timeline.
                      enum:
                      - Pending
                      - DrainAhead
                      - OtherHooks
                      - Drain
                      - VolumeWait
                      - LoadBalancerWait
                      - TargetWait
                      - InstanceDeletion
                      - NodeDeletion
                      - Finished
                      type: string
                    outcome:
                      description: How a step ended.
                      enum:
                      - Done
                      - Skipped
                      - TimedOut
                      - FellBack
                      - null
                      nullable: true
                      type: string
                    reason:
                      description: A typed reason for the outcome, such as ClusterUnreachable.
                      type: string
                    startTime:
                      description: MicroTime is version of Time with microsecond level precision.
                      format: date-time
                      type: string
                  required:
                  - name
                  - startTime
                  type: object
                type: array
              surged:
                description: Pods that were to get their replacement first, and what came of it. At most 250.
                items:
                  properties:
                    outcome:
                      description: Isolated, Replaced, CutShort, Undone or Skipped.
                      type: string
                    pod:
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    why:
                      type: string
                    withdrawal:
                      description: Absent until the pod's turn to leave has come.
                      nullable: true
                      properties:
                        remedy:
                          type: string
                        requestsMayFail:
                          type: boolean
                        why:
                          description: >-
                            Why not. For a pod that was withdrawn, a setting that was ignored, or that its
                            wait was cut short.
                          type: string
                        withdrawn:
                          default: false
                          type: boolean
                      type: object
                  required:
                  - outcome
                  - pod
                  type: object
                type: array
              surging:
                description: Set before the first pod is isolated, and until none is known to remain.
                type: boolean
              traceID:
                type: string
              unlisted:
                description: How many more entries each list would have, had it not been full.
                properties:
                  forced:
                    default: 0
                    format: uint32
                    minimum: 0.0
                    type: integer
                  freed:
                    default: 0
                    format: uint32
                    minimum: 0.0
                    type: integer
                  left:
                    default: 0
                    format: uint32
                    minimum: 0.0
                    type: integer
                  losses:
                    default: 0
                    format: uint32
                    minimum: 0.0
                    type: integer
                  plan:
                    default: 0
                    format: uint32
                    minimum: 0.0
                    type: integer
                  surged:
                    default: 0
                    format: uint32
                    minimum: 0.0
                    type: integer
                type: object
              unreachableSince:
                description: Since when no call has reached the workload API.
                format: date-time
                nullable: true
                type: string
              waits:
                description: "What has held the removal: at most 20 waits that go on, and the 20 longest that are over."
                items:
                  description: All the time for which one thing has held a removal, for one reason.
                  properties:
                    reason:
                      description: A blocker's reason, such as BudgetSpent.
                      type: string
                    seconds:
                      default: 0
                      description: How long it did, not counting the time since `since`.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    since:
                      description: Set while it holds the removal.
                      format: date-time
                      nullable: true
                      type: string
                    startTime:
                      description: When it first held the removal.
                      format: date-time
                      type: string
                    subject:
                      description: >-
                        The budget, hook or finalizer, or else the workload or object that was waited
                        for.
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                  required:
                  - reason
                  - startTime
                  - subject
                  type: object
                type: array
            type: object
        required:
        - spec
        title: MachineRemoval
        type: object
    selectableFields:
    - jsonPath: .spec.machine
    - jsonPath: .spec.machineDeployment
    - jsonPath: .status.node
    - jsonPath: .status.completionTime
    served: true
    storage: true
    subresources:
      status: {}
