<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="quantscope model.onnx" tests="9" failures="0" errors="3" skipped="0">
  <testsuite name="int8" tests="3" failures="0" errors="1" skipped="0">
    <testcase name="top1 of each class worsens by at most 0.5" classname="quantscope.int8">
      <error type="inconclusive" message="0.0000 [-0.8744, 0.8744], margin -0.3744. The worst of 6 is class 9, with 1 sample(s). The samples come from 1 group(s), and the 99.1667% interval over those spans the limit. About 7 groups like these would pass it." />
      <system-out>0.0000 [-0.8744, 0.8744], margin -0.3744. The worst of 6 is class 9, with 1 sample(s). The samples come from 1 group(s), and the 99.1667% interval over those spans the limit. About 7 groups like these would pass it.</system-out>
    </testcase>
    <testcase name="all outputs: each sample's SQNR at least 10 dB" classname="quantscope.int8">
      <system-out>15.4 dB on 126 samples, margin +5.4 dB. Measured at fc.</system-out>
    </testcase>
    <testcase name="all layers: SQNR at least 15 dB" classname="quantscope.int8">
      <system-out>27.1 dB on 2 samples, margin +12.1 dB. All 7 meet the limit; the worst is fc.</system-out>
    </testcase>
  </testsuite>
  <testsuite name="low" tests="3" failures="0" errors="1" skipped="0">
    <testcase name="top1 of each class worsens by at most 0.5" classname="quantscope.low">
      <error type="inconclusive" message="0.0000 [-0.8744, 0.8744], margin -0.3744. The worst of 6 is class 9, with 1 sample(s). The samples come from 1 group(s), and the 99.1667% interval over those spans the limit. About 7 groups like these would pass it." />
      <system-out>0.0000 [-0.8744, 0.8744], margin -0.3744. The worst of 6 is class 9, with 1 sample(s). The samples come from 1 group(s), and the 99.1667% interval over those spans the limit. About 7 groups like these would pass it.</system-out>
    </testcase>
    <testcase name="all outputs: each sample's SQNR at least 10 dB" classname="quantscope.low">
      <system-out>15.2 dB on 126 samples, margin +5.2 dB. Measured at fc.</system-out>
    </testcase>
    <testcase name="all layers: SQNR at least 15 dB" classname="quantscope.low">
      <system-out>21.1 dB on 2 samples, margin +6.1 dB. All 7 meet the limit; the worst is conv2.</system-out>
    </testcase>
  </testsuite>
  <testsuite name="cpu" tests="3" failures="0" errors="1" skipped="0">
    <testcase name="top1 of each class worsens by at most 0.5" classname="quantscope.cpu">
      <error type="inconclusive" message="0.0000 [-0.8744, 0.8744], margin -0.3744. The worst of 6 is class 9, with 1 sample(s). The samples come from 1 group(s), and the 99.1667% interval over those spans the limit. About 7 groups like these would pass it." />
      <system-out>0.0000 [-0.8744, 0.8744], margin -0.3744. The worst of 6 is class 9, with 1 sample(s). The samples come from 1 group(s), and the 99.1667% interval over those spans the limit. About 7 groups like these would pass it.</system-out>
    </testcase>
    <testcase name="all outputs: each sample's SQNR at least 10 dB" classname="quantscope.cpu">
      <system-out>15.4 dB on 126 samples, margin +5.4 dB. Measured at fc.</system-out>
    </testcase>
    <testcase name="all layers: SQNR at least 15 dB" classname="quantscope.cpu">
      <system-out>27.1 dB on 2 samples, margin +12.1 dB. All 7 meet the limit; the worst is fc.</system-out>
    </testcase>
  </testsuite>
</testsuites>
