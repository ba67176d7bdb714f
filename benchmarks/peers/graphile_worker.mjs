// graphile-worker with the settings of its "Performance" page.
// Usage: node graphile_worker.mjs install|serve NPM_PREFIX

import { openSync, writeSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";

const [command, npmPrefix] = process.argv.slice(2);
// The packages are in the peers' environment, which `import` does not search.
const { run, runMigrations } = createRequire(join(npmPrefix, "package.json"))("graphile-worker");

const CONCURRENT_JOBS = 24;
const preset = {
  worker: {
    connectionString: process.env.DATABASE_URL,
    concurrentJobs: CONCURRENT_JOBS,
    maxPoolSize: CONCURRENT_JOBS + 1,
    localQueue: { size: 500 },
    completeJobBatchDelay: 0,
    failJobBatchDelay: 0,
  },
};

const timingFile = openSync(process.env.BENCHMARK_STAMPS, "a");
// The layout of `work.TIMING_RECORD`: an int64 and two doubles, in native byte order.
const record = new Float64Array(3);
const recordNumber = new BigInt64Array(record.buffer, 0, 1);

// `Date.now()` has a resolution of 1 ms, too coarse for latency.
const getEpochSeconds = () => (performance.timeOrigin + performance.now()) / 1000;

function empty(number) {
  record[1] = getEpochSeconds();
  recordNumber[0] = BigInt(number);
  record[2] = getEpochSeconds();
  writeSync(timingFile, record);
}

if (command === "install") {
  await runMigrations({ preset });
} else {
  const runner = await run({ preset, taskList: { empty } });
  await runner.promise;
}
