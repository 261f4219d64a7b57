<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="quantscope model.onnx" tests="4" failures="0" errors="0" skipped="0">
  <testsuite name="int8" tests="2" failures="0" errors="0" skipped="0">
    <testcase name="top1 worsens by at most 0.2" classname="quantscope.int8">
      <system-out>0.0397 [0.0089, 0.0895], margin +0.1603. The whole 95% interval meets the limit.</system-out>
    </testcase>
    <testcase name="all layers: SQNR at least 15 dB" classname="quantscope.int8">
      <system-out>31.8 dB, margin +16.8 dB. All 7 meet the limit; the worst is conv2.</system-out>
    </testcase>
  </testsuite>
  <testsuite name="mixed" tests="2" failures="0" errors="0" skipped="0">
    <testcase name="top1 worsens by at most 0.2" classname="quantscope.mixed">
      <system-out>0.0159 [-0.0142, 0.0560], margin +0.1841. The whole 95% interval meets the limit.</system-out>
    </testcase>
    <testcase name="all layers: SQNR at least 15 dB" classname="quantscope.mixed">
      <system-out>31.6 dB, margin +16.6 dB. All 7 meet the limit; the worst is conv2.</system-out>
    </testcase>
  </testsuite>
</testsuites>
