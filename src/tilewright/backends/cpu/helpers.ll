; How a helper thread gets its jobs, without the GIL. See threads.py.
;
; A seat is a row of 64-bit words: its state, whether its thread is asleep, the lock that the thread
; sleeps on, and then the job: a kernel and its five arguments.
; The states are 0 idle, 1 called, 2 busy and 3 dismissed. RELAX is the processor's pause.

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)

; The helper's whole life. After a job it spins for a moment, since launches come in runs.
define void @serve(ptr %seat) nounwind {
entry:
  %asleep = getelementptr i64, ptr %seat, i64 1
  %lock.at = getelementptr i64, ptr %seat, i64 2
  %job.at = getelementptr i64, ptr %seat, i64 3
  br label %look
look:
  %spins = phi i64 [0, %entry], [0, %work], [0, %sleep], [0, %rouse], [0, %accept], [%more, %spin]
  %state = load atomic i64, ptr %seat seq_cst, align 8
  switch i64 %state, label %spin [i64 1, label %accept  i64 3, label %leave]
accept:
  %swap = cmpxchg ptr %seat, i64 1, i64 2 seq_cst seq_cst
  %accepted = extractvalue {i64, i1} %swap, 1
  br i1 %accepted, label %work, label %look
work:
  %job = load {ptr, ptr, ptr, ptr, ptr, i64}, ptr %job.at
  %kernel = extractvalue {ptr, ptr, ptr, ptr, ptr, i64} %job, 0
  %arguments = extractvalue {ptr, ptr, ptr, ptr, ptr, i64} %job, 1
  %counters = extractvalue {ptr, ptr, ptr, ptr, ptr, i64} %job, 2
  %scratch = extractvalue {ptr, ptr, ptr, ptr, ptr, i64} %job, 3
  %handler = extractvalue {ptr, ptr, ptr, ptr, ptr, i64} %job, 4
  %fuel = extractvalue {ptr, ptr, ptr, ptr, ptr, i64} %job, 5
  call void %kernel(ptr %arguments, ptr %counters, ptr %scratch, ptr %handler, i64 %fuel)
  store atomic i64 0, ptr %seat seq_cst, align 8
  br label %look
spin:
  RELAX
  %more = add i64 %spins, 1
  %patient = icmp ult i64 %more, 4000
  br i1 %patient, label %look, label %doze
doze:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %latest = load atomic i64, ptr %seat seq_cst, align 8
  %idle = icmp eq i64 %latest, 0
  br i1 %idle, label %sleep, label %rouse
rouse:  ; Whoever clears the flag decides. If the caller has, it also releases the lock.
  %flag = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %unnoticed = icmp eq i64 %flag, 1
  br i1 %unnoticed, label %look, label %sleep
sleep:
  %lock = load ptr, ptr %lock.at
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %look
leave:
  ret void
}

; Calls or dismisses an idle helper.
define void @tell(ptr %seat, i64 %state) nounwind {
entry:
  %asleep = getelementptr i64, ptr %seat, i64 1
  %lock.at = getelementptr i64, ptr %seat, i64 2
  %lock = load ptr, ptr %lock.at
  store atomic i64 %state, ptr %seat seq_cst, align 8
  %flag = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %sleeps = icmp eq i64 %flag, 1
  br i1 %sleeps, label %wake, label %done
wake:
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; Takes back a job that has not started, or waits a moment for one that has. Gives the state.
define i64 @settle(ptr %seat) nounwind {
entry:
  cmpxchg ptr %seat, i64 1, i64 0 seq_cst seq_cst
  br label %look
look:
  %spins = phi i64 [0, %entry], [%more, %spin]
  %state = load atomic i64, ptr %seat seq_cst, align 8
  %busy = icmp eq i64 %state, 2
  br i1 %busy, label %spin, label %done
spin:
  RELAX
  %more = add i64 %spins, 1
  %patient = icmp ult i64 %more, 4000
  br i1 %patient, label %look, label %done
done:
  ret i64 %state
}

; An acquiring load, which Python lacks.
define i64 @observe(ptr %word) nounwind {
entry:
  %value = load atomic i64, ptr %word acquire, align 8
  ret i64 %value
}
