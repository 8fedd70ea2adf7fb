<!-- Each user gets a queue, as by default. Masters have no limit, as in the sandbox's Capacity queue. -->
<allocations>
  <defaultQueueSchedulingPolicy>drf</defaultQueueSchedulingPolicy>
  <queueMaxAMShareDefault>-1.0</queueMaxAMShareDefault>
</allocations>
