import sys,time,os;sys.path.insert(0,'../shared/checks')
import numpy as np,jax,jax.numpy as jnp,gymnasium,jaxpolicy as jp
from jaxpolicy.learning import update as U
from gym_tasks import episode
ENV={'pend':('Pendulum-v1',200,15),'idp':('InvertedDoublePendulum-v5',100,50),'swim':('Swimmer-v5',200,100),'chee':('HalfCheetah-v5',100,100),'hop':('Hopper-v5',200,100),'walk':('Walker2d-v5',200,100)}
from jaxpolicy.learning.sample_lqg import *
def tag(s): return 'LTSHGF-'[int(s.proposer)]
def gym(name,seed,v,**kw):
    en,T,R=ENV[name];env=gymnasium.make(en);hi=env.action_space.high;(n,)=env.observation_space.shape;L=jp.sample_lqg(limits=(-hi,hi),**kw)
    s=L.init(jp.LinearGaussian(np.zeros((T,len(hi),n),'f'),np.zeros((T,len(hi)),'f'),np.tile(np.diag((.3*hi)**2),(T,1,1))));rng=np.random.default_rng(seed);log=[];ts=[]
    for i in range(R//5):
        X,A,M,c=map(np.stack,zip(*(episode(env,s.policy,rng) for _ in range(5))));w=tag(s);t=time.time();s,info=jax.block_until_ready(L.update(s,X,A,M,costs=c));ts.append(time.time()-t);log.append(f'{w}{-c.sum(1).mean():.0f}')
        if v: print(i,log[-1],f'st {info.status} own {info.own} caution {s.caution:.2g} expl {s.exploration:.2g} {ts[-1]:.1f}s',flush=True)
    return round(-float(episode(env,s.best_policy)[3].sum())),*log,f'{np.median(ts):.1f}s'
def rig(name,seed,v,n=10,noise=0.,meas=0,**kw):
    import learner as Lr
    r=Lr.Rig(Lr.TASKS[name],noise);L=jp.sample_lqg(**kw) if meas else jp.sample_lqg(r.cost,r.final_cost,**kw);s=L.init(Lr.first_policy(r));log=[];ts=[]
    for key in jax.random.split(jax.random.key(seed),n):
        X,A,c,_=r.run(key,s.policy,5);ex={'costs':jax.vmap(jax.vmap(lambda x,u:r.cost(x,u,0)))(X[:,:-1],A).at[:,-1].add(jax.vmap(r.final_cost)(X[:,-1]))} if meas else {}
        t=time.time();s,info=jax.block_until_ready(L.update(s,X,A,**ex));ts.append(time.time()-t);log.append(f'{tag(s)}{Lr.gap(r,s.policy):.2g}')
        if v: print(log[-1],f'J {c.mean():.4g} st {info.status} own {info.own} caution {s.caution:.2g} expl {s.exploration:.2g} {ts[-1]:.1f}s',flush=True)
    return f'{Lr.gap(r,s.best_policy):.2g}',*log,f'{np.median(ts):.1f}s'
def ncp(name,seed,v,**kw):
    import noisy_cartpole as task
    L=jp.sample_lqg(task.cost,task.final_cost,limits=(-10,10),angles=(2,),**kw);trial=jax.jit(task.trial);s=L.init(jp.LinearGaussian(jnp.zeros((60,1,4)),jnp.zeros(1),5.8**2*jnp.eye(1)),rollouts=1,memory=8);log=[]
    for key,tk in jax.random.split(jax.random.key(seed),(5,2)):
        X,A,_=trial(key,s.policy.K,s.policy.k,jnp.sqrt(s.policy.cov[:,0]));s,info=L.update(s,X[None],A[None]);x=trial(tk,s.policy.K,s.policy.k,jnp.zeros((60,1)))[2];log.append(f'{tag(s)}{jax.vmap(task.final_cost)(x).sum():.0f}{"*"*int(task.succeeded(x))}')
        if v: print(log[-1],f'J {info.cost:.3g} st {info.status} own {info.own} caution {s.caution:.2g} expl {s.exploration:.2g}')
    return log
from jaxpolicy.learning.models import *
from jaxpolicy.learning import choosing as Ch,judging as J,exploring as X,problem as Pr
from jaxpolicy.learning.planners import gradient as G,trajectory as Tr,search as Se
from jaxpolicy.learning.models import network as N
K=U.KNOBS
NN=dict(model=network_model,planners=(policy_gradient,),fallback=None);GP=dict(fallback=None)
for a in sys.argv[1:]:
    if '=' in a.split(':')[0]: exec(a);'K' in a[0] or 'Se.S' in a or jax.clear_caches();print(a);continue
    name,_,kw=a.partition(':');o=eval(f'dict({kw})');v=o.pop('v',0);U.DEBUG=Ch.DEBUG=v>1;jax.clear_caches() if 0 else 0;seeds=o.pop('s',[0])
    if name=='ncp' and not v:
        t=time.time();logs=[ncp(name,seed,v,**o) for seed in seeds];print(a,'success',[sum('*' in l[i] for l in logs) for i in range(5)],'cost',[round(float(np.mean([float(l[i][1:].strip('*')) for l in logs])),1) for i in range(5)],round(time.time()-t),'|',*(','.join(l[2:]) for l in logs),flush=True);continue
    for seed in seeds: print(a,seed,'=>',*(gym if name in ENV else ncp if name=='ncp' else rig)(name,seed,v,**o),flush=True)
