---
# Generated from the Rust type by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodemaintenances.offramp.dev
spec:
  group: offramp.dev
  names:
    categories:
    - offramp
    kind: NodeMaintenance
    plural: nodemaintenances
    singular: nodemaintenance
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.cluster
      name: Cluster
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.total
      name: Nodes
      type: integer
    - jsonPath: .status.done
      name: Done
      type: integer
    - jsonPath: .status.out
      name: Out
      type: integer
    - jsonPath: .status.blockers[0].reason
      name: Blocker
      type: string
    - jsonPath: .spec.reason
      name: Reason
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Takes Nodes out of service a few at a time, and brings them back.
        properties:
          spec:
            description: Which Nodes to take out, how many at a time, and until when.
            properties:
              cluster:
                description: >-
                  A Cluster in this namespace. Without it the Nodes are those of offramp's own
                  cluster.
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: "selector, nodes and cluster cannot be changed: create another NodeMaintenance"
                  rule: self == oldSelf
              deleteEmptyDirData:
                description: Evict pods whose emptyDir is then lost.
                type: boolean
              force:
                description: Evict pods that nothing would recreate.
                type: boolean
              loadBalancerWait:
                description: >-
                  How long load balancers get to drop an empty Node, such as "30s". The default
                  is the Cluster's, or else none.
                maxLength: 32
                nullable: true
                pattern: ^(0|([0-9]+(ms|s|m|h))+)$
                type: string
              maxUnavailable:
                description: >-
                  A number, or a percentage of the Nodes, which is rounded down to no less than
                  1. The default is 1.
                maxLength: 8
                nullable: true
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: give a number above 0, or a percentage from 1% to 100%
                  rule: "type(self) == int ? self > 0 : self.matches('^([1-9][0-9]*|([1-9][0-9]?|100)%)$')"
              nodes:
                items:
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                  type: string
                maxItems: 5000
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: "selector, nodes and cluster cannot be changed: create another NodeMaintenance"
                  rule: self == oldSelf
              paused:
                description: Stop draining, and take no further Node out.
                type: boolean
              reason:
                description: For people.
                maxLength: 256
                type: string
              selector:
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          maxLength: 317
                          minLength: 1
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                            type: string
                          maxItems: 256
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators take none
                        rule: (self.operator in ['In', 'NotIn']) == (size(self.?values.orValue([])) > 0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      type: string
                    maxProperties: 64
                    type: object
                type: object
                x-kubernetes-validations:
                - message: the selector is empty, and would select every Node
                  rule: >-
                    size(self.?matchLabels.orValue({})) + size(self.?matchExpressions.orValue([]))
                    > 0
                - message: "selector, nodes and cluster cannot be changed: create another NodeMaintenance"
                  rule: self == oldSelf
              surge:
                description: >-
                  Whether a Deployment's pod gets its replacement first. The default is the
                  Cluster's, or else never.
                enum:
                - never
                - when-blocked
                - always
                nullable: true
                type: string
              until:
                description: When a Node comes back. The default is Released.
                enum:
                - Released
                - Rebooted
                - null
                nullable: true
                type: string
              window:
                description: When a Node may be taken out, such as "Mon-Fri 22:00-06:00 Europe/Berlin".
                maxLength: 1024
                minLength: 1
                nullable: true
                type: string
            type: object
            x-kubernetes-validations:
            - message: give either selector or nodes
              rule: has(self.selector) != has(self.nodes)
            - message: "selector, nodes and cluster cannot be changed: create another NodeMaintenance"
              rule: >-
                has(self.nodes) == has(oldSelf.nodes) && has(self.cluster) ==
                has(oldSelf.cluster)
          status:
            nullable: true
            properties:
              blockerCount:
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
              completionTime:
                description: MicroTime is version of Time with microsecond level precision.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: Drained, Complete and Blocked.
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
              done:
                format: uint32
                minimum: 0.0
                type: integer
              forced:
                description: Pods whose grace period was cut, because their Node was down. At most 250.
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
                description: Evicted pods that nothing recreates, or that lost an emptyDir. At most 250.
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
              newer:
                description: Selected Nodes that joined after the start, and are left alone.
                format: uint32
                minimum: 0.0
                type: integer
              newestNodeTime:
                description: When the newest Node was created, as the maintenance began.
                format: date-time
                nullable: true
                type: string
              nodes:
                description: Those that have a slot. At most 100.
                items:
                  properties:
                    name:
                      type: string
                    since:
                      description: MicroTime is version of Time with microsecond level precision.
                      format: date-time
                      nullable: true
                      type: string
                    stage:
                      description: The stage of its hold, or Absent if it was deleted while it was out.
                      type: string
                    traceID:
                      type: string
                    uid:
                      type: string
                  required:
                  - name
                  - stage
                  - uid
                  type: object
                type: array
              out:
                description: The Nodes that have a slot.
                format: uint32
                minimum: 0.0
                type: integer
              phase:
                description: How far a maintenance is.
                enum:
                - Pending
                - Running
                - Paused
                - Finishing
                - Restoring
                - Complete
                - Released
                type: string
              skipped:
                description: >-
                  The Nodes that were given back, or began to be removed, before their
                  maintenance.
                format: uint32
                minimum: 0.0
                type: integer
              skippedNodes:
                description: At most 100.
                items:
                  type: string
                type: array
              total:
                description: The Nodes that are waiting, out, done or skipped.
                format: uint32
                minimum: 0.0
                type: integer
              waiting:
                format: uint32
                minimum: 0.0
                type: integer
              waits:
                description: "What has held it: at most 20 waits that go on, and the 20 longest that are over."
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
            required:
            - blockerCount
            - done
            - newer
            - out
            - phase
            - skipped
            - total
            - waiting
            type: object
        required:
        - spec
        title: NodeMaintenance
        type: object
        x-kubernetes-validations:
        - message: the name becomes a label's value, so it has at most 63 characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
